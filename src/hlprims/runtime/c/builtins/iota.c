/* Counts from 0. */
#include "builtin.h"

int hlp_iota_argv(void **arguments) {
    int64_t *numbers = DATA(0), count = SIZE(0, 0);
    for (int64_t i = 0; i < count; i++) numbers[i] = i;
    return 0;
}
