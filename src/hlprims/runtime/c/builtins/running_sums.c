/* The running sums along the middle one of three axes. Those of floats are kept in double. */
#include "builtin.h"

enum { X, OPTIONS, Y };
enum { SIDE_BY_SIDE = 256 };

#define SUM(type, wide)                                                            \
    for (int64_t first = 0; first < inner; first += SIDE_BY_SIDE) {                \
        int64_t count = inner - first < SIDE_BY_SIDE ? inner - first : SIDE_BY_SIDE; \
        wide sums[count];                                                          \
        memset(sums, 0, sizeof sums);                                              \
        for (int64_t i = 0; i < length; i++) {                                     \
            int64_t row = (o * length + (is_reversed ? length - 1 - i : i)) * inner + first; \
            const type *x = (const type *)DATA(X) + row;                           \
            type *y = (type *)DATA(Y) + row;                                       \
            for (int64_t k = 0; k < count; k++) {                                  \
                wide before = sums[k];                                             \
                sums[k] += x[k];                                                   \
                y[k] = is_exclusive ? before : sums[k];                            \
            }                                                                      \
        }                                                                          \
    }

int hlp_running_sums_argv(void **arguments) {
    const int64_t *options = DATA(OPTIONS), is_exclusive = options[0], is_reversed = options[1];
    const int64_t length = SIZE(X, 1), inner = SIZE(X, 2);
    for (int64_t o = 0; o < SIZE(X, 0); o++) {
        if (ARRAY(X)->type.code != FLOAT) SUM(uint64_t, uint64_t)
        else if (ITEM_BYTES(X) == 4) SUM(float, double)
        else SUM(double, double)
    }
    return 0;
}
