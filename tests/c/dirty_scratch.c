/* Runs a call on scratch memory that is full of one pattern, and tells whether any was computed on. */
#include <malloc.h>
#include <stdint.h>

#include "float_mode.h"
#include "runtime.h"

/* As in scratch.c: a block starts this far before its memory, and a thread keeps so many. */
enum { HEADER = 128, KEPT_BLOCKS = 16 };
enum { STACK_WORDS = 1 << 16 };
#ifdef __x86_64__
enum { ALARMS = 3 }; /* MXCSR's sticky flags: an invalid operation, and a denormal operand */
#else
enum { ALARMS = 0 };
#endif

static void fill(volatile uint32_t *words, size_t count, uint32_t pattern) {
    while (count) words[--count] = pattern;
}

static void fill_heap(uint32_t pattern) {
    char *blocks[KEPT_BLOCKS];
    for (int i = 0; i < KEPT_BLOCKS; i++) {
        blocks[i] = halide_malloc(NULL, 1);
        fill((uint32_t *)blocks[i], (malloc_usable_size(blocks[i] - HEADER) - HEADER) / 4, pattern);
    }
    for (int i = 0; i < KEPT_BLOCKS; i++) halide_free(NULL, blocks[i]);
}

__attribute__((noinline)) static void fill_stack(uint32_t pattern) {
    uint32_t words[STACK_WORDS];
    fill(words, STACK_WORDS, pattern);
}

int alarms_of(void (*call)(void), uint32_t pattern) {
    fill_heap(pattern);
    fill_stack(pattern);
    set_float_mode(get_float_mode() & ~ALARMS);
    call();
    return get_float_mode() & ALARMS;
}
