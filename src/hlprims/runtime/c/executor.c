/* Runs a program: a plan, a model or a bundle's kernel. engine/assembler.py gives the format. */
#include "float_mode.h"
#include "runtime.h"

#include <inttypes.h>
#include <time.h>

enum { END, ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, GUARD, FIT, JUMP_UNLESS, LOAD, STORE, CALL, FAIL,
       STORE32 };

static const double POLL_SECONDS = 0.1;

#define NEXT hlp_term(*word++, sizes)

_Thread_local uint64_t hlp_entropy;

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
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

static char *address(const int64_t *word, const int64_t *sizes, const hlp_context *context) {
    return (char *)((uintptr_t)hlp_slot(context, word[0]) + hlp_term(word[1], sizes));
}

/* A kernel whose last result is empty has nothing to do. */
static int run_kernel(const hlp_program *program, const int64_t *word, const int64_t *sizes,
                      const hlp_context *context) {
    static const _Alignas(64) char nothing[64]; /* Halide refuses null, even for an empty array. */
    hlp_call *call = context->call;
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
        buffers[i] = (hlp_buffer){.host = address(word, sizes, context), .type = {word[2], word[3], 1},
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
                        const hlp_context *context) {
    unsigned callers_mode = get_float_mode();
    set_float_mode(callers_mode | FLUSH_DENORMALS);
    int error = run_kernel(program, word, sizes, context);
    set_float_mode(callers_mode);
    return error;
}

static int fit(hlp_context *context, int room, int64_t bytes) {
    if (bytes <= INT32_MAX) return hlp_fit(context->rooms, room, bytes > 0 ? bytes : 0, context->call);
    return hlp_fail(context->call, HLP_BAD_SIZES,
                    "these data make a value too large: %" PRId64 " bytes, where the limit is 2 GiB", bytes);
}

/* The coarse clock is cheap enough to read at every iteration. */
static int is_interrupted(hlp_poll *poll, double *due) {
    double time = now(CLOCK_MONOTONIC_COARSE), was_due = *due;
    if (time < was_due) return 0;
    *due = time + POLL_SECONDS;
    return was_due && poll();
}

static int run(const hlp_program *program, int64_t start, int64_t *sizes, hlp_context *context) {
    double due = 0;
    for (const int64_t *word = program->code + start;;) {
        int operation = *word++;
        switch (operation) {
        case END: return 0;
        case GUARD:
            if (NEXT < 0) return HLP_BROKEN_GUARD;
            break;
        case FIT: {
            int error = fit(context, word[1], hlp_term(word[2], sizes));
            if (error) return context->failed_call = word[0], error;
            word += 3;
            break;
        }
        case JUMP_UNLESS: {
            const int64_t *next = hlp_term(word[0], sizes) > 0 ? word + 2 : program->code + word[1];
            if (next < word && context->poll && is_interrupted(context->poll, &due))
                return hlp_fail(context->call, HLP_INTERRUPTED, "it was interrupted");
            word = next;
            break;
        }
        case LOAD: {
            const char *number = address(word + 2, sizes, context);
            sizes[word[0]] = word[1] == 1 ? *number != 0 : *(const int64_t *)number;
            word += 4;
            break;
        }
        case STORE:
        case STORE32: {
            void *number = address(word + 1, sizes, context);
            if (operation == STORE) *(int64_t *)number = hlp_term(word[0], sizes);
            else *(int32_t *)number = hlp_term(word[0], sizes);
            word += 3;
            break;
        }
        case CALL: {
            double *seconds = context->seconds, before = seconds ? now(CLOCK_MONOTONIC) : 0;
            int flushes = word[word[0] - 1];
            int error = (flushes ? run_flushing : run_kernel)(program, word + 2, sizes, context);
            if (seconds) seconds[word[1]] += now(CLOCK_MONOTONIC) - before;
            if (error) return context->failed_call = word[1], error == HLP_OUT_OF_MEMORY ? error : HLP_ERROR;
            word += word[0];
            break;
        }
        case FAIL: return hlp_fail(context->call, HLP_BAD_SIZES, "%s", (const char *)word);
        default: {
            int64_t *result = &sizes[*word++], a = NEXT, b = NEXT;
            if (compute(operation, a, b, result)) return HLP_BROKEN_GUARD;
        }
        }
    }
}

int64_t hlp_measure(const hlp_program *program, int64_t *sizes) {
    int error = run(program, HLP_HEAD, sizes, &(hlp_context){0});
    return error ?: hlp_term(program->code[HLP_ARENA_BYTES], sizes);
}

int hlp_execute(const hlp_program *program, int64_t *sizes, hlp_context *context) {
    context->failed_call = -1;
    return run(program, program->code[HLP_BODY], sizes, context);
}
