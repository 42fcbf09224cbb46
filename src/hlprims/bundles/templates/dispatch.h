/* A bundle describes its kernels in these tables, and dispatch.c calls them from there. */
#ifndef HLPRIMS_DISPATCH_H
#define HLPRIMS_DISPATCH_H

#include "bundle.h"

/* Every program here is given the kernel's sizes. */

typedef struct {
    const char *name;
    int in_place;     /* whether it may be the very array that is an output */
    int width;        /* the bytes of an element */
    uint64_t sized;   /* a bit for each size that is the length of one of its axes */
    hlp_program pack; /* from the array to its packed form; no code if that is a plain copy */
} hlp_argument;

/* A kernel on one target. */
typedef struct {
    hlp_program spans;             /* writes each argument's bytes, as given and as packed */
    hlp_program run;               /* takes the packed form of each argument that has one */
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
    const hlp_program *shapes;  /* each writes the logical shape of an output */
    const hlp_variant *variant; /* one for each target, with no code if it was not built */
} hlp_kernel;

extern const hlp_kernel hlp_kernels[];

/* The work behind the functions of a bundle's header. Bit i of `packed` marks array i as packed. */
int hlp_run(const hlp_kernel *kernel, const int *sizes, uint64_t packed, void *const *arrays);
int hlp_pack(const hlp_kernel *kernel, const int *sizes, int input, const void *given, void *packed);
size_t hlp_packed_bytes(const hlp_kernel *kernel, const int *sizes, int input);
int hlp_shape(const hlp_kernel *kernel, const int *sizes, int output, int *shape);

#endif
