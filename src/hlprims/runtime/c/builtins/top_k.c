/* The k largest or smallest numbers of each row, best first, and their places. */
#include "ordering.h"

enum { X, OPTIONS, VALUES, INDICES, SCRATCH };

int hlp_top_k_argv(void **arguments) {
    const int64_t *options = DATA(OPTIONS), k = options[0], is_largest = options[1];
    int64_t length = SIZE(X, 1), *indices = DATA(INDICES), bytes = ITEM_BYTES(X);
    if (k < 0 || k > length)
        return hlp_fail(THE_CALL, HLP_ERROR, "k is %lld, but the axis has %lld elements",
                        (long long)k, (long long)length);
    entry *best = DATA(SCRATCH);
    char *values = DATA(VALUES);
    for (int64_t row = 0; k && row < SIZE(X, 0); row++) {
        select_best(ARRAY(X), row * length, length, k, is_largest ? 1 : -1, NAN, best);
        for (int64_t i = 0; i < k; i++, values += bytes) {
            *indices++ = best[i].index;
            copy_item(values, (char *)DATA(X) + (row * length + best[i].index) * bytes, bytes);
        }
    }
    return 0;
}
