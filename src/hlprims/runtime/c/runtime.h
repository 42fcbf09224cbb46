/* What a compiled pipeline needs around it: threads, scratch memory, errors and the CPU's features.
 *
 * Pipelines are compiled with no_runtime, and these files stand in for Halide's own runtime,
 * which aborts on errors and whose pool neither shrinks nor survives a fork.
 */
#ifndef HLPRIMS_RUNTIME_H
#define HLPRIMS_RUNTIME_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* These three have the binary layout of Halide's halide_buffer_t and its parts. */
typedef struct {
    int32_t min, extent, stride;
    uint32_t flags;
} hlp_dimension;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} hlp_type;

typedef struct {
    uint64_t device;
    const void *device_interface;
    void *host;
    uint64_t flags;
    hlp_type type;
    int32_t dimensions;
    const hlp_dimension *dim;
    void *padding;
} hlp_buffer;

/* One per call, passed as the user context, so that an error on any thread reaches the caller. */
typedef struct {
    atomic_flag failed;
    char message[256];
} hlp_call;

/* Halide's codes, where it has one. */
enum { HLP_ERROR = -1, HLP_OUT_OF_MEMORY = -11 };
/* The program is not for these sizes; its poll has stopped it; it has said why no program is. */
enum { HLP_BROKEN_GUARD = -100, HLP_INTERRUPTED = -101, HLP_BAD_SIZES = -102 };

/* Record the call's first error, and return `code`. */
int hlp_fail(hlp_call *call, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The words that hold the features which targets need: on x86 those of CPUID and one for the vendor,
 * and on Arm HWCAP. cpu.py names their bits. */
enum { HLP_FEATURE_WORDS = 6 };
typedef struct {
    uint32_t word[HLP_FEATURE_WORDS];
} hlp_features;
hlp_features hlp_cpu_features(void);

/* The cores that affinity and the cgroups listed in the file `membership` leave us. */
int hlp_usable_cores(const char *membership, const char *cgroup_root);

/* Let a thread or process (0 is the caller) use all the cores that OpenMP's binding kept from it. */
void hlp_unbind(int thread);

enum { HLP_MAX_THREADS = 1024 };
int hlp_get_threads(void);
void hlp_set_threads(int count);
/* Give the calling thread's loops a count of their own, or the pool's for 0. Return the old one. */
int hlp_set_own_threads(int count);

/* OpenMP's GOMP_parallel and omp_get_thread_num, and how many threads to ask it for. */
typedef struct {
    void (*start)(void (*work)(void *), void *data, unsigned size, unsigned flags);
    int (*member)(void);
    int size;
} hlp_team;

/* Run the calling thread's loops on this team from now on, or on the pool if its size is 0. */
void hlp_lend_team(hlp_team team);

typedef int (*hlp_task)(void *call, int index, uint8_t *closure);
/* Given no task, it returns how many threads a loop would have. A bundle that borrows a pool holds
 * only this function of it. */
int halide_do_par_for(void *call, hlp_task task, int first, int count, uint8_t *closure);

/* The arguments are the call's record, as a rule the count of threads, and the buffers. */
typedef int (*hlp_pipeline)(void **arguments);

/* engine/assembler.py describes the code. The first `given` of its table of `sizes` are those of the
 * caller's arrays. The caller gives the table too. */
typedef struct {
    const int64_t *code;
    const hlp_pipeline *pipelines;
    int given, sizes;
} hlp_program;

enum { HLP_BODY, HLP_ARENA_BYTES, HLP_ROOMS, HLP_HEAD }; /* the first words of the code */
enum { HLP_NO_SLOT = -1 }; /* room i has the slot HLP_NO_SLOT - i, from 1 on */

/* Holds blocks whose sizes depend on data, one after another in time. */
typedef struct {
    char *memory;
    size_t bytes, needed; /* the second is the most that this run has asked for */
} hlp_room;

typedef struct {
    hlp_room *room;
    int count;
} hlp_rooms;

/* Make a room hold so many bytes. It keeps what it has, though perhaps at another address. */
int hlp_fit(hlp_rooms *rooms, int index, size_t bytes, hlp_call *call);
/* After a run, give back what only earlier and far larger ones needed. */
void hlp_trim(hlp_rooms *rooms);
void hlp_free_rooms(hlp_rooms *rooms);

/* A long loop calls it about ten times a second, and stops unless it returns 0. */
typedef int hlp_poll(void);

/* What a run works with. All but the first two may be null, if the program has no rooms. */
typedef struct {
    void *const *memory; /* by slot: the arrays, and then the arena */
    hlp_call *call;
    hlp_rooms *rooms;
    hlp_poll *poll;
    double *seconds; /* each call's time is added to its element */
    int failed_call; /* the number of the call that failed or had no room, or else -1 */
} hlp_context;

static inline char *hlp_slot(const hlp_context *context, int64_t slot) {
    if (slot == HLP_NO_SLOT) return NULL;
    return slot < 0 ? context->rooms->room[HLP_NO_SLOT - slot].memory : context->memory[slot];
}

static inline int64_t hlp_term(int64_t term, const int64_t *sizes) {
    return term & 1 ? sizes[term >> 1] : term >> 1;
}

/* Work out the sizes that follow from the given ones. Return the bytes of the arena, or
 * HLP_BROKEN_GUARD. */
int64_t hlp_measure(const hlp_program *program, int64_t *sizes);

/* Run a program that has been measured. */
int hlp_execute(const hlp_program *program, int64_t *sizes, hlp_context *context);

/* What random nodes without a seed draw from, or 0 until one needs it. A model's call clears it. A run
 * that starts again in another plan keeps it, since a second draw would favour what suits a plan. */
extern _Thread_local uint64_t hlp_entropy;

void *halide_malloc(void *call, size_t bytes);
void halide_free(void *call, void *memory);

#endif
