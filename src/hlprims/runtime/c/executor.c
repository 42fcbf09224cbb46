/* Runs a list of kernel calls: those of one plan or of a whole model, from Python or in a bundle. */
#include "runtime.h"

#include <time.h>

static int run_step(const hlp_step *step, void *const *memory, hlp_call *call) {
    hlp_buffer buffers[step->count];
    void *arguments[step->count + 1];
    arguments[0] = &call;
    for (int i = 0; i < step->count; i++) {
        const hlp_operand *operand = &step->operands[i];
        uintptr_t base = operand->slot == HLP_NO_SLOT ? 0 : (uintptr_t)memory[operand->slot];
        buffers[i] = (hlp_buffer){.host = (void *)(base + operand->offset), .type = operand->type,
                                  .dimensions = operand->rank, .dim = operand->dim};
        arguments[i + 1] = &buffers[i];
    }
    return step->pipeline(arguments);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int hlp_execute(const hlp_step *steps, int count, void *const *memory, hlp_call *call,
                double *seconds) {
    int error = 0;
    for (int i = 0; i < count && !error; i++) {
        double start = seconds ? now() : 0;
        error = run_step(&steps[i], memory, call);
        if (seconds) seconds[i] = now() - start;
    }
    return error;
}
