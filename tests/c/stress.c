/* Drives the runtime as pipelines do, from several callers at once, for the sanitizers to watch. */
#include "runtime.h"

#include <assert.h>
#include <pthread.h>
#include <string.h>

enum { CALLERS = 8, ROUNDS = 300, TASKS = 37, FAILING_ROUND = 7 };

typedef struct {
    int round, nested;
    int results[TASKS];
} loop;

static int run(hlp_call *call, int round, int nested);

static int task(void *call, int index, uint8_t *closure) {
    loop *self = (loop *)closure;
    size_t bytes = (size_t)(index * 977 + self->round * 131) % 50000 + 1;
    char *scratch = halide_malloc(call, bytes);
    assert(scratch && (uintptr_t)scratch % 128 == 0);
    memset(scratch, index, bytes);
    self->results[index] += scratch[bytes - 1] + 1;
    halide_free(call, scratch);
    if (self->round % 50 == FAILING_ROUND) return hlp_fail(call, HLP_ERROR, "task %d", index);
    return index == 0 && !self->nested ? run(call, self->round, 1) : 0;
}

static int run(hlp_call *call, int round, int nested) {
    loop self = {.round = round, .nested = nested};
    int error = halide_do_par_for(call, task, 0, TASKS, (uint8_t *)&self);
    for (int i = 0; i < TASKS && !error; i++) assert(self.results[i] == i + 1);
    return error;
}

static void *caller(void *number) {
    for (int round = 0; round < ROUNDS; round++) {
        hlp_call call = {.failed = ATOMIC_FLAG_INIT};
        if (!number && round % 5 == 0) hlp_set_threads(1 + round / 5 % 6);
        int fails = round % 50 == FAILING_ROUND;
        assert(run(&call, round, 0) == (fails ? HLP_ERROR : 0));
        assert((strncmp(call.message, "task ", 5) == 0) == fails);
    }
    return NULL;
}

int main(void) {
    assert(hlp_get_threads() >= 1);
    assert(!halide_malloc(NULL, SIZE_MAX));
    caller(NULL);
    pthread_t callers[CALLERS];
    for (intptr_t i = 0; i < CALLERS; i++)
        assert(pthread_create(&callers[i], NULL, caller, (void *)i) == 0);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    caller(NULL); /* leave workers that hold scratch, for the exit to clean up */
    return 0;
}
