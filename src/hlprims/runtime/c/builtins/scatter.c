/* y = x, and then y[o, indices[o, i, k], k] = updates[o, i, k] in turn, or a reduction of the two.
 *
 * The first and the last axis of the indices may be 1 long. Then whole rows move at once.
 */
#include "builtin.h"

enum { X, INDICES, UPDATES, OPTIONS, Y };
enum { NONE, ADD, MULTIPLY, MAXIMUM, MINIMUM };

/* Integers wrap, so they are added and multiplied as unsigned. As in ONNX Runtime, a maximum or a
 * minimum keeps a NaN that it has, and takes no new one. */
#define REDUCE(type, wrapping)                                                    \
    for (int64_t i = 0; i < count; i++) {                                         \
        type a = ((type *)to)[i], b = ((const type *)from)[i];                    \
        ((type *)to)[i] = reduction == ADD        ? (type)((wrapping)a + b)       \
                          : reduction == MULTIPLY ? (type)((wrapping)a * b)       \
                          : (reduction == MAXIMUM ? b > a : b < a) ? b : a;       \
    }

static inline void reduce(void *to, const void *from, int64_t count, hlp_type type, int reduction) {
    if (type.code == SIGNED) REDUCE(int64_t, uint64_t)
    else if (type.code != FLOAT) REDUCE(uint64_t, uint64_t)
    else if (type.bits == 32) REDUCE(float, float)
    else REDUCE(double, double)
}

int hlp_scatter_argv(void **arguments) {
    const int64_t *options = DATA(OPTIONS), reduction = options[0], counts_back = options[1];
    const int64_t outer = SIZE(X, 0), items = SIZE(X, 1), inner = SIZE(X, 2), bytes = ITEM_BYTES(X);
    const int64_t count = SIZE(INDICES, 1), runs = SIZE(INDICES, 2), run = runs == 1 ? inner : 1;
    const hlp_type type = ARRAY(X)->type;
    const char *from = DATA(UPDATES);
    char *y = DATA(Y);
    if (y != DATA(X)) memcpy(y, DATA(X), outer * items * inner * bytes);
    for (int64_t o = 0; o < outer; o++, y += items * inner * bytes) {
        const int64_t *index = (const int64_t *)DATA(INDICES) + (SIZE(INDICES, 0) > 1) * o * count * runs;
        for (int64_t i = 0; i < count; i++)
            for (int64_t k = 0; k < runs; k++, index++, from += run * bytes) {
                int64_t item = *index < 0 && counts_back ? *index + items : *index;
                if (item < 0 || item >= items)
                    return hlp_fail(THE_CALL, HLP_ERROR, "%lld is out of range as an index into an axis of %lld",
                                    (long long)*index, (long long)items);
                char *to = y + (item * inner + k) * bytes;
                if (reduction == NONE) copy_item(to, from, run * bytes);
                else reduce(to, from, run, type, reduction);
            }
    }
    return 0;
}
