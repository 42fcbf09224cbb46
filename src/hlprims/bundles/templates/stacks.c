/* Scratch memory for a model's kernels, so that a run allocates nothing.
 *
 * An instance reserves a stack for each thread. Pages that no kernel reaches cost no memory.
 */
#define _GNU_SOURCE
#include "model.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { ALIGNMENT = 128 }; /* the most that Halide assumes, and the most it may read past an end */

typedef struct frame {
    struct frame *below;
    char *end; /* null if it is on the heap */
    int stack, is_free;
} frame;

/* A thread holds a stack only while it has a frame on it. This is not initial-exec, because glibc
 * keeps room for only a few such libraries to be loaded late. */
static _Thread_local frame *top;

int hlp_open_stacks(hlp_stacks *stacks, size_t bytes) {
    int threads = hlp_pool_size(), cores = hlp_usable_cores("/proc/self/cgroup", "/sys/fs/cgroup");
    /* With one to spare, threads that are added later can wait for their turn. */
    stacks->count = (threads > cores ? threads : cores) + 1;
    stacks->bytes = bytes;
    stacks->is_taken = calloc(stacks->count, sizeof(atomic_bool));
    void *memory = mmap(NULL, stacks->count * bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    stacks->memory = memory == MAP_FAILED ? NULL : memory;
    return stacks->memory && stacks->is_taken;
}

void hlp_close_stacks(hlp_stacks *stacks) {
    if (stacks->memory) munmap(stacks->memory, stacks->count * stacks->bytes);
    free(stacks->is_taken);
}

/* A thread tries the one that it had last, which is in its cache. */
static int take_stack(hlp_stacks *stacks) {
    static _Thread_local int last;
    for (;; sched_yield())
        for (int i = 0; i < stacks->count; i++) {
            int stack = (last + i) % stacks->count;
            if (!atomic_exchange(&stacks->is_taken[stack], 1)) return last = stack;
        }
}

void *halide_malloc(void *call, size_t bytes) {
    hlp_stacks *stacks = call;
    if (bytes > SIZE_MAX / 2) return NULL;
    bytes = (bytes / ALIGNMENT + 3) * ALIGNMENT;
    size_t used = top ? top->end - (stacks->memory + top->stack * stacks->bytes) : 0;
    frame *made;
    if (bytes > stacks->bytes - used) {
        /* No default schedule asks for so much, but a tuned one may. */
        if (!(made = aligned_alloc(ALIGNMENT, bytes))) return NULL;
        made->end = NULL;
    } else {
        int stack = top ? top->stack : take_stack(stacks);
        made = (frame *)(stacks->memory + stack * stacks->bytes + used);
        *made = (frame){top, (char *)made + bytes, stack, 0};
        top = made;
    }
    return (char *)made + ALIGNMENT;
}

void halide_free(void *call, void *memory) {
    frame *freed = (frame *)((char *)memory - ALIGNMENT);
    if (!freed->end) return free(freed);
    int stack = freed->stack;
    for (freed->is_free = 1; top && top->is_free;) top = top->below;
    if (!top) atomic_store(&((hlp_stacks *)call)->is_taken[stack], 0);
}
