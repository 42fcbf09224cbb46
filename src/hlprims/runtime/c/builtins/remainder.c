/* The remainders of two vectors of float64, whose long division may take 2,000 steps. */
#include "builtin.h"

#include <math.h>

enum { A, B, HAS_SIGN_OF_B, Y };

int hlp_remainder_argv(void **arguments) {
    const double *a = DATA(A), *b = DATA(B);
    const int64_t has_sign_of_b = *(const int64_t *)DATA(HAS_SIGN_OF_B);
    double *y = DATA(Y);
    for (int64_t i = 0; i < SIZE(A, 0); i++) {
        double rest = fmod(a[i], b[i]);
        y[i] = !has_sign_of_b ? rest : copysign(rest && (rest < 0) != (b[i] < 0) ? rest + b[i] : rest, b[i]);
    }
    return 0;
}
