/* The distinct rows of a matrix, in sorted order or in that of their first appearance. */
#include "ordering.h"

enum { X, IS_SORTED, FIRSTS, INVERSE, COUNTS, SCRATCH, TOTAL };

int hlp_unique_argv(void **arguments) {
    int64_t rows = SIZE(X, 0), columns = SIZE(X, 1), total = 0;
    int64_t *firsts = DATA(FIRSTS), *inverse = DATA(INVERSE), *counts = DATA(COUNTS);
    entry *order = DATA(SCRATCH);
    for (int64_t i = 0; i < rows; i++) order[i].index = i;
    for (int64_t column = columns; column--;) {
        for (int64_t i = 0; i < rows; i++)
            order[i].key = key_of(ARRAY(X), order[i].index * columns + column);
        sort(order, rows, order + rows);
    }

    /* Each row first points to the earliest of its equals, and then takes that one's number. */
    for (int64_t i = 0, first = 0; i < rows; i++) {
        int64_t row = order[i].index;
        int is_new = !i;
        for (int64_t column = 0; column < columns && !is_new; column++)
            is_new = key_of(ARRAY(X), row * columns + column) != key_of(ARRAY(X), first * columns + column);
        inverse[row] = first = is_new ? row : first;
    }
    for (int64_t i = 0; i < rows; i++) {
        int64_t row = *(const int64_t *)DATA(IS_SORTED) ? order[i].index : i;
        if (inverse[row] == row) firsts[total] = row, counts[total] = 0, inverse[row] = total++;
        else inverse[row] = inverse[inverse[row]];
        counts[inverse[row]]++;
    }
    *(int64_t *)DATA(TOTAL) = total;
    return 0;
}
