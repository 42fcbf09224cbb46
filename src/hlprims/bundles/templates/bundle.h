/* What bundle.c offers to both kinds of bundle. */
#ifndef HLPRIMS_BUNDLE_H
#define HLPRIMS_BUNDLE_H

#include "runtime.h"

/* The codes in a bundle's header. */
enum { OK, BAD_ARGUMENT, UNSUPPORTED_CPU, OUT_OF_MEMORY, KERNEL_FAILED, BAD_WEIGHTS };
enum { CACHE_LINE = 64 };

typedef struct {
    const char *name; /* null at the end of the list */
    int is_built;
    hlp_features needs; /* to run */
    hlp_features wants; /* to be taken without being named */
} hlp_target;

extern const hlp_target hlp_targets[];

typedef int hlp_parallel_for(void *call, hlp_task task, int first, int count, uint8_t *closure);
extern hlp_parallel_for *hlp_pool;

/* Find the place in `hlp_targets` of the best that can run. */
int hlp_choose_target(hlp_call *call, int *target);

/* Return `error`, having kept the call's message for `hlp_last_error` if there was one. */
int hlp_report(const char *function, const hlp_call *call, int error);

int hlp_resize_pool(int threads);
int hlp_pool_size(void);
const char *hlp_target_name(void);
const char *hlp_last_error(void);

#endif
