/* Gives the sum of the sizes of a sequence's items along an axis, and then the shape of the first,
 * which must be that of all along the other axes. The options are the count of elements, and that
 * axis or -1. */
#include "table.h"

int hlp_joined_shape_argv(void **arguments) {
    const int64_t *options = DATA(1);
    int64_t *result = DATA(2), total = 0;
    if (!COUNT) return hlp_fail(THE_CALL, HLP_ERROR, "the sequence is empty");
    for (int64_t item = 0; item < COUNT; item++) {
        if (check_row(arguments, item, options[0])) return HLP_ERROR;
        for (int axis = 0; axis < RANK; axis++) {
            int64_t size = ROW(item)[1 + axis], first = ROW(0)[1 + axis];
            if (axis == options[1]) total += size;
            else if (size != first)
                return hlp_fail(THE_CALL, HLP_ERROR, "axis %d is %" PRId64 " in item %" PRId64
                                ", but %" PRId64 " in the first", axis, size, item, first);
        }
    }
    if (total > INT32_MAX) return hlp_fail(THE_CALL, HLP_ERROR, "the items together are too large");
    memcpy(result, ROW(0), (RANK + 1) * sizeof *result);
    result[0] = total;
    return 0;
}
