/* Runs a program: a plan, a model or a bundle's kernel. engine/assembler.py gives the format. */
#include "float_mode.h"
#include "runtime.h"

#include <time.h>

enum { END, ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, GUARD, FIT, JUMP_UNLESS, LOAD, STORE, CALL, FAIL,
       STORE32 };
enum { BODY, ARENA_BYTES, HEAD }; /* the first words of the code */

#define NEXT hlp_term(*word++, sizes)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int compute(int operation, int64_t a, int64_t b, int64_t *result) {
    switch (operation) {
    case ADD: return __builtin_add_overflow(a, b, result);
    case MULTIPLY: return __builtin_mul_overflow(a, b, result);
    case DIVIDE: return b < 1 || (*result = a / b - (a % b < 0), 0);
    default: return *result = (a < b) == (operation == MINIMUM) ? a : b, 0;
    }
}

static char *address(const int64_t *word, const int64_t *sizes, void *const *memory) {
    uintptr_t base = word[0] == HLP_NO_SLOT ? 0 : (uintptr_t)memory[word[0]];
    return (char *)(base + hlp_term(word[1], sizes));
}

/* A kernel whose last result is empty has nothing to do. */
static int run_kernel(const hlp_program *program, const int64_t *word, const int64_t *sizes,
                      void *const *memory, hlp_call *call) {
    static const _Alignas(64) char nothing[64]; /* Halide refuses null, even for an empty array. */
    hlp_pipeline pipeline = program->pipelines[word[0]];
    int count = word[1], first = 1 + word[3], is_empty = 0;
    int32_t threads = halide_do_par_for(call, NULL, 0, 0, NULL);
    hlp_buffer buffers[count];
    hlp_dimension dimensions[word[2] + 1], *dim = dimensions;
    void *arguments[count + 2];
    arguments[0] = &call;
    arguments[1] = &threads;
    word += 4;
    for (int i = 0; i < count; i++) {
        buffers[i] = (hlp_buffer){.host = address(word, sizes, memory), .type = {word[2], word[3], 1},
                                  .dimensions = word[4], .dim = dim};
        arguments[first + i] = &buffers[i];
        word += 5;
        for (is_empty = 0; dim < buffers[i].dim + buffers[i].dimensions; dim++) {
            int64_t extent = NEXT, stride = NEXT;
            if (extent != (int32_t)extent || stride != (int32_t)stride)
                return hlp_fail(call, HLP_ERROR, "an array is too large for a kernel");
            *dim = (hlp_dimension){0, extent, stride, 0};
            is_empty |= !extent;
        }
        if (is_empty) buffers[i].host = (void *)nothing;
    }
    return is_empty ? 0 : pipeline(arguments);
}

/* The pool's workers take their mode from this thread. */
static int run_flushing(const hlp_program *program, const int64_t *word, const int64_t *sizes,
                        void *const *memory, hlp_call *call) {
    unsigned callers_mode = get_float_mode();
    set_float_mode(callers_mode | FLUSH_DENORMALS);
    int error = run_kernel(program, word, sizes, memory, call);
    set_float_mode(callers_mode);
    return error;
}

static int run(const hlp_program *program, int64_t start, int64_t *sizes, void *const *memory,
               hlp_call *call, double *seconds) {
    int lacks_room = 0;
    for (const int64_t *word = program->code + start;;) {
        int operation = *word++;
        /* All the blocks that one step has made too small grow before the program starts again. */
        if (lacks_room && operation != FIT) return HLP_NO_ROOM;
        switch (operation) {
        case END: return 0;
        case GUARD:
            if (NEXT < 0) return HLP_BROKEN_GUARD;
            break;
        case FIT: {
            int64_t *room = &sizes[*word++], bytes = NEXT;
            if (bytes <= *room) break;
            if (__builtin_mul_overflow(bytes, 2, room)) return HLP_BROKEN_GUARD;
            lacks_room = 1;
            break;
        }
        case JUMP_UNLESS:
            word = hlp_term(word[0], sizes) > 0 ? word + 2 : program->code + word[1];
            break;
        case LOAD: {
            const char *number = address(word + 2, sizes, memory);
            sizes[word[0]] = word[1] == 1 ? *number != 0 : *(const int64_t *)number;
            word += 4;
            break;
        }
        case STORE:
        case STORE32: {
            void *number = address(word + 1, sizes, memory);
            if (operation == STORE) *(int64_t *)number = hlp_term(word[0], sizes);
            else *(int32_t *)number = hlp_term(word[0], sizes);
            word += 3;
            break;
        }
        case CALL: {
            double before = seconds ? now() : 0;
            int flushes = word[word[0] - 1];
            int error = (flushes ? run_flushing : run_kernel)(program, word + 2, sizes, memory, call);
            if (seconds) seconds[word[1]] = error ? -1 : seconds[word[1]] + now() - before;
            if (error) return error == HLP_OUT_OF_MEMORY ? error : HLP_ERROR;
            word += word[0];
            break;
        }
        case FAIL: return hlp_fail(call, HLP_BAD_SIZES, "%s", (const char *)word);
        default: {
            int64_t *result = &sizes[*word++], a = NEXT, b = NEXT;
            if (compute(operation, a, b, result)) return HLP_BROKEN_GUARD;
        }
        }
    }
}

int64_t hlp_measure(const hlp_program *program, int64_t *sizes) {
    int error = run(program, HEAD, sizes, NULL, NULL, NULL);
    return error ?: hlp_term(program->code[ARENA_BYTES], sizes);
}

int hlp_execute(const hlp_program *program, int64_t *sizes, void *const *memory, hlp_call *call,
                double *seconds) {
    return run(program, program->code[BODY], sizes, memory, call, seconds);
}
