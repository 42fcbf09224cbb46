/* What every bundle has: the choice of a target, a pool of threads, and the last error. */
#define _GNU_SOURCE
#include "bundle.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static int best_target = -1;
static pthread_once_t configured = PTHREAD_ONCE_INIT;
static _Thread_local char last_error[320];

static int offers(hlp_features features, hlp_features asked) {
    for (int i = 0; i < HLP_FEATURE_WORDS; i++)
        if (asked.word[i] & ~features.word[i]) return 0;
    return 1;
}

/* Of the targets that can run, the best is the one that asks the most. */
static int demands(int target) {
    int count = 0;
    for (int i = 0; i < HLP_FEATURE_WORDS; i++)
        count += __builtin_popcount(hlp_targets[target].needs.word[i]);
    return count;
}

static void configure(void) {
    const char *cap = getenv("HLPRIMS_MAX_ISA"), *text = getenv("HLPRIMS_NUM_THREADS");
    hlp_features cpu = hlp_cpu_features();
    const hlp_target *named = NULL;
    for (const hlp_target *target = hlp_targets; cap && target->name; target++)
        if (strcasecmp(cap, target->name) == 0) named = target;
    for (int i = 0; hlp_targets[i].name; i++) {
        const hlp_target *target = &hlp_targets[i];
        if (target->is_built && offers(cpu, target == named ? target->needs : target->wants) &&
            (!named || offers(named->needs, target->needs)) &&
            (best_target < 0 || demands(i) >= demands(best_target)))
            best_target = i;
    }
    long threads = text ? strtol(text, NULL, 10) : 0;
    if (threads >= 1 && threads <= HLP_MAX_THREADS) hlp_set_threads((int)threads);
}

const char *hlp_target_name(void) {
    pthread_once(&configured, configure);
    return best_target < 0 ? NULL : hlp_targets[best_target].name;
}

int hlp_choose_target(hlp_call *call, int *target) {
    if (hlp_target_name()) return *target = best_target, OK;
    int least = 0;
    while (!hlp_targets[least].is_built) least++;
    int could_run = offers(hlp_cpu_features(), hlp_targets[least].needs);
    return hlp_fail(call, UNSUPPORTED_CPU, "this bundle needs %s, which %s", hlp_targets[least].name,
                    could_run ? "HLPRIMS_MAX_ISA rules out" : "this CPU lacks");
}

int hlp_report(const char *function, const hlp_call *call, int error) {
    if (error) snprintf(last_error, sizeof last_error, "%s: %s", function, call->message);
    return error;
}

int hlp_pool_size(void) {
    pthread_once(&configured, configure);
    return hlp_get_threads();
}

int hlp_resize_pool(int threads) {
    pthread_once(&configured, configure);
    if (threads >= 1 && threads <= HLP_MAX_THREADS) return hlp_set_threads(threads), OK;
    snprintf(last_error, sizeof last_error, "the number of threads must be from 1 to %d, not %d",
             HLP_MAX_THREADS, threads);
    return BAD_ARGUMENT;
}

const char *hlp_last_error(void) { return last_error; }

/* Pipelines find their pool through this pointer. pool.c is compiled under the other name. */
hlp_parallel_for hlp_own_pool;
hlp_parallel_for *hlp_pool = hlp_own_pool;

int halide_do_par_for(void *call, hlp_task task, int first, int count, uint8_t *closure) {
    return hlp_pool(call, task, first, count, closure);
}
