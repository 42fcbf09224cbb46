/* A sequence is its items' elements, one item after another, and a table. That has a row for each
 * item: where it ends, and then its shape. A bundle's caller may give one, so none is trusted. */
#include "builtin.h"

#include <inttypes.h>

/* These are for the table that is a builtin's first operand. */
#define COUNT SIZE(0, 0)
#define RANK (SIZE(0, 1) - 1)
#define ROW(item) ((const int64_t *)DATA(0) + (item) * (RANK + 1))
#define START(item) ((item) ? *ROW((item) - 1) : 0)

static inline int check_row(void **arguments, int64_t item, int64_t elements) {
    int64_t start = START(item), end = *ROW(item), size = 1;
    int is_sound = 0 <= start && start <= end && end <= elements;
    for (int axis = 1; axis <= RANK; axis++) {
        int64_t length = ROW(item)[axis];
        is_sound &= 0 <= length && length <= INT32_MAX && !__builtin_mul_overflow(size, length, &size);
    }
    if (is_sound && size == end - start) return 0;
    return hlp_fail(THE_CALL, HLP_ERROR, "row %" PRId64 " of the sequence's table does not fit its data", item);
}
