/* The thread pool, which runs one parallel loop at a time.
 *
 * The caller cuts the loop into one share per thread and opens it. Each thread works through its
 * own share, so that a repeated call finds its data in the same core's cache, and then takes from
 * the others. The caller waits only for workers that joined, so one that is asleep costs nothing.
 * A caller that finds the pool busy runs its loop alone, and so does a task that has a loop of its
 * own. A loop of one task leaves the pool free for those.
 *
 * With many threads, nothing may be written by all of them. So each has its own counter of tasks
 * and its own flag to say that it has joined, and those without a share neither wake nor join.
 *
 * A caller that also uses OpenMP can lend its team, which then takes the workers' place. Otherwise
 * the team would spin, for milliseconds after each of its loops, on the cores that they need.
 */
#define _GNU_SOURCE
#include "float_mode.h"
#include "runtime.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Long enough to span the gap between two layers, and short beside a scheduler's time slice. */
enum { SPIN_NANOSECONDS = 200000, SPINS_PER_CHECK = 64 };
/* A futex tells 32 kinds of sleeper apart. The first workers have one each, and the rest the last. */
enum { BELLS = 32 };
/* Waking a thread takes microseconds, so the caller wakes a few, and each of those a few more. */
enum { WAKES = 2 };

#define OWN_LINE _Alignas(64)

static struct {
    pthread_mutex_t owner; /* held for the length of a loop or a resize */
    atomic_int threads;    /* 0 until it is set or first needed */
    int workers, forked;
    pthread_t worker[HLP_MAX_THREADS];

    OWN_LINE atomic_uint epoch; /* odd while a loop is open */
    atomic_int shares;          /* 0 between loops */
    atomic_int stopping;
    hlp_task task;
    void *call;
    uint8_t *closure;
    unsigned float_mode;

    OWN_LINE atomic_int sleepers[BELLS];
    OWN_LINE atomic_int all_taken, error;
    struct {
        OWN_LINE atomic_long next;
        long end;
        OWN_LINE atomic_int has_joined;
    } share[HLP_MAX_THREADS];
} pool;

static _Thread_local hlp_team lent;
static _Thread_local int own_threads;

#ifdef __x86_64__
static void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
/* `yield` takes no time on a core with one thread, and `isb` waits about as `pause` does. */
static void relax(void) { __asm__ volatile("isb"); }
#else
static void relax(void) {}
#endif

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void work(int self) {
    int shares = pool.shares;
    for (int i = 0, s = self; i < shares && !pool.all_taken; i++, s = s + 1 < shares ? s + 1 : 0) {
        /* Look before taking, since all the threads can read a share that is empty at once. */
        long end = pool.share[s].end, index;
        while (!pool.error && pool.share[s].next < end && (index = pool.share[s].next++) < end) {
            int error = pool.task(pool.call, (int)index, pool.closure);
            if (error) pool.error = error;
        }
    }
    if (!pool.all_taken) pool.all_taken = 1;
}

static int bell_of(int worker) { return worker < BELLS ? worker : BELLS - 1; }

/* Wake a few of the workers that have a share in the open loop. */
static void wake_some(void) {
    unsigned bells = 0;
    for (int bell = bell_of(pool.shares - 1); bell > 0; bell--)
        if (pool.sleepers[bell]) bells |= 1u << bell;
    if (bells) syscall(SYS_futex, &pool.epoch, FUTEX_WAKE_BITSET_PRIVATE, WAKES, NULL, NULL, bells);
}

static void await_change(unsigned seen, long *deadline, int bell) {
    for (unsigned spins = 1; pool.epoch == seen; spins++) {
        relax();
        if (spins % SPINS_PER_CHECK || nanoseconds() < *deadline) continue;
        pool.sleepers[bell]++;
        long is_late =
            syscall(SYS_futex, &pool.epoch, FUTEX_WAIT_BITSET_PRIVATE, seen, NULL, NULL, 1u << bell);
        pool.sleepers[bell]--;
        if (is_late) continue;
        *deadline = nanoseconds() + SPIN_NANOSECONDS;
        if (!pool.all_taken) wake_some();
    }
}

static void *serve(void *number) {
    int self = (int)(intptr_t)number;
    hlp_unbind(0);
    /* Only a loop in which it has a share keeps a worker awake. */
    for (long deadline = nanoseconds() + SPIN_NANOSECONDS;;) {
        unsigned seen = pool.epoch;
        if (pool.stopping) return NULL;
        if (seen % 2 && self < pool.shares) {
            /* Join first and look again: the caller closes first and then sees who joined. */
            pool.share[self].has_joined = 1;
            if (pool.epoch == seen) {
                /* Flush-to-zero must not depend on which thread ran a task. */
                set_float_mode(pool.float_mode);
                work(self);
            }
            pool.share[self].has_joined = 0;
            deadline = nanoseconds() + SPIN_NANOSECONDS;
        }
        await_change(seen, &deadline, bell_of(self));
    }
}

/* If the system refuses a thread, the loop runs on those that there are. */
static void start_workers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    /* A fault that is blocked ends the process without running its handler. */
    sigdelset(&all, SIGILL), sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.workers < count) {
        void *self = (void *)(intptr_t)(pool.workers + 1);
        if (pthread_create(&pool.worker[pool.workers], NULL, serve, self) != 0) break;
        pthread_setname_np(pool.worker[pool.workers++], "hlprims");
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void stop_workers(void) {
    pool.stopping = 1;
    pool.epoch += 2;
    syscall(SYS_futex, &pool.epoch, FUTEX_WAKE_PRIVATE, HLP_MAX_THREADS, NULL, NULL, 0);
    while (pool.workers) pthread_join(pool.worker[--pool.workers], NULL);
    pool.stopping = 0;
}

int hlp_get_threads(void) {
    int unset = 0;
    if (!pool.threads)
        atomic_compare_exchange_strong(&pool.threads, &unset,
                                       hlp_usable_cores("/proc/self/cgroup", "/sys/fs/cgroup"));
    return pool.threads;
}

void hlp_set_threads(int count) {
    pool.threads = count;
    pthread_mutex_lock(&pool.owner);
    if (pool.workers >= pool.threads) stop_workers();
    pthread_mutex_unlock(&pool.owner);
}

int hlp_set_own_threads(int count) {
    int before = own_threads;
    own_threads = count;
    return before;
}

static int threads_of_caller(void) {
    int threads = own_threads ? own_threads : hlp_get_threads();
    return lent.size && lent.size < threads ? lent.size : threads;
}

void hlp_lend_team(hlp_team team) {
    if (!pool.forked) lent = team; /* an OpenMP team hangs in the child of a fork */
}

static void serve_in_team(void *team) {
    int self = ((const hlp_team *)team)->member();
    if (self >= pool.shares) return;
    unsigned own_mode = get_float_mode();
    set_float_mode(pool.float_mode);
    work(self);
    set_float_mode(own_mode);
}

static void work_with_workers(void) {
    pool.epoch++;
    wake_some();
    work(0);
    pool.epoch++;
    /* Yield now and then, in case the worker that we wait for wants this core. */
    for (int s = pool.shares - 1; s > 0; s--)
        for (unsigned spins = 1; pool.share[s].has_joined; spins++)
            spins % (16 * SPINS_PER_CHECK) ? relax() : (void)sched_yield();
}

static int run_alone(void *call, hlp_task task, int first, int count, uint8_t *closure) {
    int error = 0;
    for (int i = 0; i < count && !error; i++) error = task(call, first + i, closure);
    return error;
}

int halide_do_par_for(void *call, hlp_task task, int first, int count, uint8_t *closure) {
    int threads = threads_of_caller();
    if (!task) return threads;
    if (count < 2 || threads < 2 || pool.shares || pthread_mutex_trylock(&pool.owner) != 0)
        return run_alone(call, task, first, count, closure);
    if (!lent.size) {
        threads = threads_of_caller(); /* The pool may have shrunk before we held it. */
        if (pool.workers < threads - 1) start_workers(threads - 1);
        if (pool.workers < threads - 1) threads = pool.workers + 1;
    }

    pool.task = task;
    pool.call = call;
    pool.closure = closure;
    pool.float_mode = get_float_mode();
    pool.error = pool.all_taken = 0;
    int shares = count < threads ? count : threads, each = count / shares, longer = count % shares;
    for (long s = 0, next = first; s < shares; s++) {
        atomic_store_explicit(&pool.share[s].next, next, memory_order_relaxed);
        pool.share[s].end = next += each + (s < longer);
    }
    pool.shares = shares;

    /* Always the whole team: asked for fewer, OpenMP would end threads and start them again. */
    lent.size ? lent.start(serve_in_team, &lent, lent.size, 0) : work_with_workers();

    int error = pool.error;
    pool.shares = 0;
    pthread_mutex_unlock(&pool.owner);
    return error;
}

/* Only the thread that forked lives on in the child, whatever the others were doing. */
static void forget_workers(void) {
    pthread_mutex_init(&pool.owner, NULL);
    for (int s = 1; s <= pool.workers; s++) pool.share[s].has_joined = 0;
    pool.workers = lent.size = 0;
    pool.forked = 1;
    pool.epoch = pool.stopping = pool.shares = 0;
    for (int bell = 0; bell < BELLS; bell++) pool.sleepers[bell] = 0;
}

__attribute__((constructor)) static void start(void) {
    pthread_mutex_init(&pool.owner, NULL);
    pthread_atfork(NULL, NULL, forget_workers);
}

/* Workers must not outlive the code that they run, if the library is unloaded. */
__attribute__((destructor)) static void stop(void) {
    if (pthread_mutex_trylock(&pool.owner) != 0) return;
    stop_workers();
    pthread_mutex_unlock(&pool.owner);
}
