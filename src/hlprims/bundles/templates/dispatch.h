/* A bundle describes its kernels in these tables, and dispatch.c calls them from there. */
#ifndef HLPRIMS_DISPATCH_H
#define HLPRIMS_DISPATCH_H

#include "bundle.h"

enum { HLP_MAX_ARRAYS = 48, HLP_MAX_RANK = 16 };

/* (sizes[size] + offset) / divisor */
typedef struct {
    int size, offset, divisor;
} hlp_stair;

/* The scale times the stairs, in steps of `step`, rounded up. */
typedef struct {
    int scale, step, count;
    const hlp_stair *stairs;
    int gap; /* the elements between neighbours that are not the array's */
    int pitch; /* the least stride */
} hlp_extent;

/* The innermost extent comes first. */
typedef struct {
    uint8_t code, bits;
    int rank;
    const hlp_extent *extents;
} hlp_array;

typedef struct {
    const char *name;
    int in_place; /* whether it may be the very array that is an output */
    hlp_array given;
    hlp_pipeline pack; /* null if the pipeline reads the array as it is given */
    hlp_array packed;
} hlp_argument;

/* A kernel on one target. */
typedef struct {
    hlp_pipeline pipeline;
    const hlp_argument *arguments; /* the inputs, then the outputs */
    uint64_t fingerprint;          /* tells its packed arrays from all others */
} hlp_variant;

typedef struct {
    const char *label;
    int least, most;
    int empties; /* whether there is nothing to compute when it is 0 */
} hlp_size;

typedef struct {
    const char *name;
    int sizes, inputs, outputs;
    const hlp_size *size;
    const hlp_variant *variant; /* one for each target, with no pipeline if it was not built */
} hlp_kernel;

extern const hlp_kernel hlp_kernels[];

/* The work behind the functions of a bundle's header. Bit i of `packed` marks array i as packed. */
int hlp_run(const hlp_kernel *kernel, const int *sizes, uint64_t packed, void *const *arrays);
int hlp_pack(const hlp_kernel *kernel, const int *sizes, int input, const void *given, void *packed);
size_t hlp_packed_bytes(const hlp_kernel *kernel, const int *sizes, int input);
int hlp_shape(const hlp_kernel *kernel, const int *sizes, const hlp_array *logical, int *shape);

#endif
