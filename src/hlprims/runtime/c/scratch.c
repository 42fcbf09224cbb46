/* Scratch memory. Each thread keeps the blocks that it freed last, so that a repeated call
 * meets neither malloc nor a page fault. */
#include "runtime.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    ALIGNMENT = 128, /* the most that Halide assumes, and the most it may read past either end */
    KEPT_BLOCKS = 16,
    KEPT_BYTES = 64 << 20,
};

typedef struct block {
    struct block *next;
    size_t bytes;
} block;

static pthread_key_t kept; /* this thread's free blocks, newest first */
static int can_keep;

static void free_all(void *list) {
    for (block *b = list, *next; b; b = next) {
        next = b->next;
        free(b);
    }
}

__attribute__((constructor)) static void start(void) {
    can_keep = pthread_key_create(&kept, free_all) == 0;
}

/* Run after the pool's, whose workers need the key to free their blocks as they end. */
__attribute__((destructor(101))) static void stop(void) {
    if (!can_keep) return;
    can_keep = 0;
    free_all(pthread_getspecific(kept));
    pthread_key_delete(kept);
}

void *halide_malloc(void *call, size_t bytes) {
    (void)call;
    block *list = can_keep ? pthread_getspecific(kept) : NULL, **best = NULL, *found;
    for (block **link = &list; *link; link = &(*link)->next)
        if ((*link)->bytes >= bytes && (!best || (*link)->bytes < (*best)->bytes)) best = link;

    if (best) {
        found = *best;
        *best = found->next;
        pthread_setspecific(kept, list);
    } else {
        if (bytes > SIZE_MAX / 2) return NULL;
        found = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 3) * ALIGNMENT);
        if (!found) return NULL;
        found->bytes = bytes;
    }
    return (char *)found + ALIGNMENT;
}

void halide_free(void *call, void *memory) {
    (void)call;
    block *freed = (block *)((char *)memory - ALIGNMENT);
    freed->next = can_keep ? pthread_getspecific(kept) : NULL;
    if (!can_keep || freed->bytes > KEPT_BYTES || pthread_setspecific(kept, freed) != 0) {
        free(freed);
        return;
    }

    block *last = freed;
    size_t bytes = freed->bytes;
    for (int count = 1; last->next && count < KEPT_BLOCKS; count++, last = last->next)
        if ((bytes += last->next->bytes) > KEPT_BYTES) break;
    free_all(last->next);
    last->next = NULL;
}
