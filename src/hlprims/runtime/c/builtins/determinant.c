/* The determinant of each matrix, by Gaussian elimination with partial pivoting. */
#include "builtin.h"

#include <math.h>

enum { MATRICES, SCRATCH, Y };

static double determinant(int64_t n, double a[n][n]) {
    /* The exponent is kept apart, since a product in range may pass out of it on the way. */
    double product = 1;
    int exponent = 0, more;
    for (int64_t k = 0; k < n && product != 0; k++) {
        int64_t pivot = k;
        for (int64_t i = k + 1; i < n; i++)
            if (fabs(a[i][k]) > fabs(a[pivot][k]) || isnan(a[i][k])) pivot = i;
        for (int64_t j = k; j < n; j++) {
            double other = a[k][j];
            a[k][j] = a[pivot][j], a[pivot][j] = other;
        }
        product = frexp(product * (pivot == k ? a[k][k] : -a[k][k]), &more);
        exponent += more;
        for (int64_t i = k + 1; i < n && product != 0; i++) {
            double factor = a[i][k] / a[k][k];
            for (int64_t j = k + 1; j < n; j++) a[i][j] -= factor * a[k][j];
        }
    }
    return ldexp(product, exponent);
}

int hlp_determinant_argv(void **arguments) {
    const int64_t n = SIZE(MATRICES, 1);
    const double *matrix = DATA(MATRICES);
    double *y = DATA(Y);
    for (int64_t i = 0; i < SIZE(MATRICES, 0); i++, matrix += n * n)
        y[i] = n ? determinant(n, memcpy(DATA(SCRATCH), matrix, n * n * sizeof(double))) : 1;
    return 0;
}
