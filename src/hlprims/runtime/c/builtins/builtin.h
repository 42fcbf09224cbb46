/* What is serial by nature, or too simple to be worth a kernel.
 *
 * A builtin is called as a kernel is, on arrays in C order: its inputs, and then its outputs. It is
 * skipped if the last is empty. NAME.c defines hlp_NAME_argv, and a bundle holds those that it calls.
 */
#include "../runtime.h"

#include <string.h>

#define THE_CALL (*(hlp_call **)arguments[0])
#define THREADS (*(const int32_t *)arguments[1])
#define ARRAY(index) ((const hlp_buffer *)arguments[(index) + 2])
#define DATA(index) (ARRAY(index)->host)
#define ITEM_BYTES(index) ((size_t)ARRAY(index)->type.bits / 8)
/* The axes count from the outermost, as in NumPy. */
#define SIZE(index, axis) ((int64_t)ARRAY(index)->dim[ARRAY(index)->dimensions - 1 - (axis)].extent)

enum { SIGNED, UNSIGNED, FLOAT }; /* the codes of types */

/* A copy of a size that the compiler knows is one instruction, and any other a call. */
static inline void copy_item(void *to, const void *from, size_t bytes) {
    if (bytes == 4) memcpy(to, from, 4);
    else if (bytes == 8) memcpy(to, from, 8);
    else memcpy(to, from, bytes);
}
