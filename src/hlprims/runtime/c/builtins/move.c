/* Copies a vector to another, which it may overlap. */
#include "builtin.h"

enum { MOVE_BYTES = 32 << 10 }; /* in a task */

typedef struct {
    char *to;
    const char *from;
    size_t bytes;
} move;

static int move_part(void *call, int index, uint8_t *closure) {
    (void)call;
    const move *whole = (const move *)closure;
    size_t start = (size_t)index * MOVE_BYTES, left = whole->bytes - start;
    memcpy(whole->to + start, whole->from + start, left < MOVE_BYTES ? left : MOVE_BYTES);
    return 0;
}

int hlp_move_argv(void **arguments) {
    if (SIZE(0, 0) != SIZE(1, 0)) return hlp_fail(THE_CALL, HLP_ERROR, "a value has changed its size");
    move whole = {DATA(1), DATA(0), SIZE(1, 0) * ITEM_BYTES(1)};
    int overlaps = whole.to < whole.from + whole.bytes && whole.from < whole.to + whole.bytes;
    if (overlaps || whole.bytes < 4 * MOVE_BYTES || THREADS < 2)
        return memmove(whole.to, whole.from, whole.bytes), 0;
    int parts = (whole.bytes + MOVE_BYTES - 1) / MOVE_BYTES;
    return halide_do_par_for(THE_CALL, move_part, 0, parts, (uint8_t *)&whole);
}
