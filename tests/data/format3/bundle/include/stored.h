/* The bundle stored, built by hlprims for sse41.
 *
 * Every function may be called from many threads at once, and none aborts. Those that return a
 * code give STORED_OK or an error, which stored_error() then describes.
 */
#ifndef STORED_HLPRIMS_BUNDLE_H
#define STORED_HLPRIMS_BUNDLE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    STORED_OK = 0,
    STORED_BAD_ARGUMENT = 1,    /* nothing has been written */
    STORED_UNSUPPORTED_CPU = 2, /* the CPU has none of the bundle's targets */
    STORED_OUT_OF_MEMORY = 3,
    STORED_KERNEL_FAILED = 4
};

/* The message of this thread's last error, or "". It lasts until the thread's next error. */
const char *stored_error(void);

/* The target in use, such as "avx2", or NULL if none can run. It is the best that the CPU has and
 * that the environment variable HLPRIMS_MAX_ISA allows. */
const char *stored_target(void);

/* The threads that a call may use, the caller's included: at first HLPRIMS_NUM_THREADS, or else
 * one for each usable core. Results do not depend on it. Each bundle has a pool of its own. */
int stored_get_num_threads(void);
int stored_set_num_threads(int count);

enum { STORED_BAD_WEIGHTS = 5 }; /* the file is missing or damaged, or is another model's */

/* An instance of the model. It runs one call at a time, so give each thread its own. */
typedef struct stored_model stored_model;

/* An input or an output. */
typedef struct {
    const char *name, *dtype;
    int rank;
    const int64_t *shape;
    size_t bytes;
} stored_tensor;

/* Read the weights, share/stored/weights.bin in the bundle's folder,
 * check them and pack them for this CPU. After an error the model is NULL. */
int stored_create(const char *weights, stored_model **model);

/* Make an instance that shares the packed weights. Either may be destroyed first. */
int stored_clone(const stored_model *model, stored_model **clone);

/* Compute the outputs, with no allocation. Arrays are dense and in C order, and an
 * output may not overlap another.
 *
 *   input0: "x", float32 (1 to 9 in steps of 2, 5)
 *   output0: "y", float32 (at run time, 4)
 *   output1: "places", int64 (1, at run time) */
int stored_run(stored_model *model, const float *input0, float *output0, int64_t *output1);

/* It may be NULL. */
void stored_destroy(stored_model *model);

/* Describe an input or an output at its largest, or return NULL past the last. */
const stored_tensor *stored_input(int index);
const stored_tensor *stored_output(int index);

/* Give the inputs' shapes for the runs that follow. One may be NULL if its sizes are
 * fixed or are those of earlier inputs. After an error, nothing runs until they are set. */
int stored_set_shapes(stored_model *model, const int64_t *input0_shape);

/* Describe an output at the shapes that are set, or return NULL if none are. A size that
 * depends on data is the most that a run may write, and after a run what it did write. */
const stored_tensor *stored_result(const stored_model *model, int index);

#ifdef __cplusplus
}
#endif

#endif

/* A bundle named like one of the system's headers, such as math.h, must not hide it. */
#if defined(__has_include_next) && __INCLUDE_LEVEL__
#pragma GCC system_header
#if __has_include_next(<stored.h>)
#include_next <stored.h>
#endif
#endif
