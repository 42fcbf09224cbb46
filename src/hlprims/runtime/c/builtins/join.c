/* Concatenates the items of a sequence that joined_shape.c has checked. It takes the table and the
 * elements. Each row of the matrix that it gives has a part of every item. */
#include "table.h"

int hlp_join_argv(void **arguments) {
    size_t rows = SIZE(2, 0), width = SIZE(2, 1) * ITEM_BYTES(2);
    const char *from = DATA(1);
    char *to = DATA(2);
    for (int64_t item = 0; item < COUNT; item++) {
        size_t part = (*ROW(item) - START(item)) / rows * ITEM_BYTES(2);
        for (size_t row = 0; row < rows; row++, from += part) memcpy(to + row * width, from, part);
        to += part;
    }
    return 0;
}
