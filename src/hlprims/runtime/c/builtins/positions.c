/* Gives the count of a mask's true elements, and then their positions. */
#include "builtin.h"

int hlp_positions_argv(void **arguments) {
    const uint8_t *mask = DATA(0);
    int64_t *result = DATA(1), size = SIZE(0, 0), count = 0;
    for (int64_t i = 0; i < size; i++) {
        result[count + 1] = i;
        count += mask[i] != 0;
    }
    result[0] = count;
    return 0;
}
