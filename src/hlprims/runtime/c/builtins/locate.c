/* Finds an item of a sequence. It takes the table, a position that may count from the end, and as
 * options the count of elements and whether the place after the last item is allowed. It gives the
 * item's number, its start and its shape. */
#include "table.h"

int hlp_locate_argv(void **arguments) {
    int64_t position = *(const int64_t *)DATA(1), *found = DATA(3);
    const int64_t *options = DATA(2), item = position < 0 ? position + COUNT : position;
    if (item < 0 || item >= COUNT + options[1])
        return hlp_fail(THE_CALL, HLP_ERROR, "position %" PRId64 " is out of range for a sequence of %" PRId64,
                        position, COUNT);
    if (COUNT && check_row(arguments, item - (item == COUNT), options[0])) return HLP_ERROR;
    found[0] = item, found[1] = START(item);
    for (int axis = 1; axis <= RANK; axis++) found[1 + axis] = item < COUNT ? ROW(item)[axis] : 0;
    return 0;
}
