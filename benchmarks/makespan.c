/* What a machine with more cores could gain, simulated on one.
 *
 * This takes the place of the pool's parallel loop. It runs a loop on one thread and times its
 * tasks, which the kernel has cut for all the threads. Then it turns a clock back to when the loop
 * would have ended, if each thread had a core and took the next task as it fell free. Memory is
 * ignored, so the result is a ceiling. What runs outside the loops counts in full.
 */
#include "runtime.h"

#include <time.h>

/* To start a loop on all the cores, and to learn that they have finished. */
static const double BARRIER = 2e-6;
static double saved;
static int is_busy;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

double simulated_seconds(void) { return now() - saved; }

/* The executor times each layer by this. */
int simulated_clock(clockid_t clock, struct timespec *time) {
    (void)clock;
    double seconds = simulated_seconds();
    *time = (struct timespec){seconds, (seconds - (long)seconds) * 1e9};
    return 0;
}

int halide_do_par_for(void *call, hlp_task task, int first, int count, uint8_t *closure) {
    int cores = hlp_get_threads(), error = 0;
    if (!task) return cores;
    /* As in the pool, a task runs its own loops alone, unless it is the only one. */
    if (is_busy || count < 2 || cores < 2) {
        for (int i = 0; i < count && !error; i++) error = task(call, first + i, closure);
        return error;
    }
    double busy[cores], longest = 0, begun = now();
    for (int core = 0; core < cores; core++) busy[core] = 0;
    is_busy = 1;
    for (int i = 0; i < count && !error; i++) {
        int idle = 0;
        for (int core = 1; core < cores; core++) idle = busy[core] < busy[idle] ? core : idle;
        double start = now();
        error = task(call, first + i, closure);
        busy[idle] += now() - start;
        longest = busy[idle] > longest ? busy[idle] : longest;
    }
    is_busy = 0;
    saved += now() - begun - longest - BARRIER;
    return error;
}
