/* The kernels of the bundle stored, built by hlprims for sse41, avx2.
 *
 * Arrays are dense, in C order, with the storage shape that each kernel lists. They need no more
 * alignment than their type's, though 64 bytes is fastest. An output may not overlap another
 * array, except where it says so.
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

/* layer: conv mb1ic4oc8_ih6oh3kh3sh2ph1 channels_last bias relu
 *
 *   mb    int       at least 0
 *   ih    int       at least 1
 *   iw    int       at least 1
 *   x     float32   [mb][ih][iw][4]
 *   w     float32   [8][4][3][3]
 *   bias  float32   [8]
 *   y     float32   [mb][(ih + 1) / 2][(iw + 1) / 2][8], written */
int stored_layer(int mb, int ih, int iw, const float *x, const float *w, const float *bias,
                 float *y);

/* Write the logical shape of y: (mb, 8, (ih + 1) / 2, (iw + 1) / 2). */
int stored_layer_y_shape(int mb, int ih, int iw, int shape[4]);

/* Pack w into a buffer of this many bytes (0 after an error), from malloc or anywhere else.
 * It suits only this CPU and address, so do not save or move it. */
size_t stored_layer_packed_w_bytes(void);
int stored_layer_pack_w(const float *w, void *packed_w);

/* stored_layer, without the cost of packing w each time. */
int stored_layer_packed(int mb, int ih, int iw, const float *x, const void *packed_w,
                        const float *bias, float *y);

/* product: gemm 3x5:5x4 float32
 *
 *   mb  int       at least 0
 *   a   float32   [mb][5]
 *   b   float32   [5][4]
 *   y   float32   [mb][4], written */
int stored_product(int mb, const float *a, const float *b, float *y);

/* Write the logical shape of y: (mb, 4). */
int stored_product_y_shape(int mb, int shape[2]);

#ifdef __cplusplus
}
#endif

#endif
