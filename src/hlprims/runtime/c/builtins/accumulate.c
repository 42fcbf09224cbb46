/* y[o, i, k] = step(y[o, i - 1, k], x[o, i, k]): running sums, products and their kin.
 *
 * The totals of floats are kept in float64, so each result is rounded once.
 */
#include "builtin.h"

#include <math.h>

enum { X, OPTIONS, Y };
enum { ADD, MULTIPLY, MAXIMUM, MINIMUM, LOG_ADD_EXP };
enum { COLUMNS = 64 }; /* that run side by side */

static double log_add_exp(double a, double b) {
    return a == b ? a + M_LN2 : (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

#define RUN(type, wide, next)                                                              \
    for (int64_t o = 0; o < outer; o++)                                                    \
        for (int64_t first = 0; first < inner; first += COLUMNS) {                         \
            const int64_t start = (o * items + is_reversed * (items - 1)) * inner + first; \
            const int64_t width = inner - first < COLUMNS ? inner - first : COLUMNS;       \
            const type *x = (const type *)DATA(X) + start;                                 \
            type *y = (type *)DATA(Y) + start;                                             \
            wide totals[COLUMNS];                                                          \
            for (int64_t i = 0, at = 0; i < items; i++, at += is_reversed ? -inner : inner) \
                for (int64_t k = 0; k < width; k++) {                                      \
                    wide b = x[at + k], a = i ? totals[k] : b;                             \
                    y[at + k] = totals[k] = i ? (next) : b;                                \
                }                                                                          \
        }

/* Integers wrap, so they are added and multiplied as unsigned. A NaN wins. */
#define ACCUMULATE(type, wide, wrapping)                            \
    switch (step) {                                                 \
    case ADD: RUN(type, wrapping, a + b) break;                     \
    case MULTIPLY: RUN(type, wrapping, a * b) break;                \
    case MAXIMUM: RUN(type, wide, b > a || b != b ? b : a) break;   \
    case MINIMUM: RUN(type, wide, b < a || b != b ? b : a) break;   \
    case LOG_ADD_EXP: RUN(type, wide, (wide)log_add_exp(a, b)) break; \
    }

int hlp_accumulate_argv(void **arguments) {
    const int64_t *options = DATA(OPTIONS), step = options[0], is_reversed = options[1];
    const int64_t outer = SIZE(X, 0), items = SIZE(X, 1), inner = SIZE(X, 2);
    const hlp_type type = ARRAY(X)->type;
    if (type.code == SIGNED) ACCUMULATE(int64_t, int64_t, uint64_t)
    else if (type.code == UNSIGNED) ACCUMULATE(uint64_t, uint64_t, uint64_t)
    else if (type.bits == 32) ACCUMULATE(float, double, double)
    else ACCUMULATE(double, double, double)
    return 0;
}
