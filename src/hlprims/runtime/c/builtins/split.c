/* Cuts an array along its middle axis into parts of the given lengths. It gives their elements, one
 * part after another, and where each part ends. The last output is only there so that it always runs. */
#include "builtin.h"

#include <inttypes.h>

int hlp_split_argv(void **arguments) {
    const int64_t *lengths = DATA(1), rows = SIZE(0, 0), size = SIZE(0, 1), inner = SIZE(0, 2);
    int64_t *ends = DATA(3), left = size;
    for (int64_t i = 0; i < SIZE(1, 0) && left >= 0; i++) left = lengths[i] < 0 ? -1 : left - lengths[i];
    if (left) return hlp_fail(THE_CALL, HLP_ERROR, "the lengths are negative, or do not add up to %" PRId64, size);
    size_t step = inner * ITEM_BYTES(0);
    char *to = DATA(2);
    for (int64_t i = 0, done = 0; i < SIZE(1, 0); done += lengths[i++]) {
        for (int64_t row = 0; row < rows; row++, to += lengths[i] * step)
            memcpy(to, (const char *)DATA(0) + (row * size + done) * step, lengths[i] * step);
        ends[i] = (done + lengths[i]) * rows * inner;
    }
    return 0;
}
