/* Gives 64 bits that are new in each call of a model. */
#include "builtin.h"

#include <sys/random.h>

int hlp_entropy_argv(void **arguments) {
    if (!hlp_entropy && getentropy(&hlp_entropy, sizeof hlp_entropy))
        return hlp_fail(THE_CALL, HLP_ERROR, "the system gives no entropy; give the node a seed");
    *(uint64_t *)DATA(0) = hlp_entropy;
    return 0;
}
