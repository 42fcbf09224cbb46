/* The bundle @name@, built by hlprims for @targets@.
 *
 * Every function may be called from many threads at once, and none aborts. Those that return a
 * code give @NAME@_OK or an error, which @name@_error() then describes.
 */
#ifndef @NAME@_HLPRIMS_BUNDLE_H
#define @NAME@_HLPRIMS_BUNDLE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    @NAME@_OK = 0,
    @NAME@_BAD_ARGUMENT = 1,    /* nothing has been written */
    @NAME@_UNSUPPORTED_CPU = 2, /* the CPU has none of the bundle's targets */
    @NAME@_OUT_OF_MEMORY = 3,
    @NAME@_KERNEL_FAILED = 4
};

/* The message of this thread's last error, or "". It lasts until the thread's next error. */
const char *@name@_error(void);

/* The target in use, such as "avx2", or NULL if none can run. It is the best that the CPU has and
 * that the environment variable HLPRIMS_MAX_ISA allows. */
const char *@name@_target(void);

/* The threads that a call may use, the caller's included: at first HLPRIMS_NUM_THREADS, or else
 * one for each usable core. Results do not depend on it. Each bundle has a pool of its own. */
int @name@_get_num_threads(void);
int @name@_set_num_threads(int count);

@own@
#ifdef __cplusplus
}
#endif

#endif

/* A bundle named like one of the system's headers, such as math.h, must not hide it. */
#if defined(__has_include_next) && __INCLUDE_LEVEL__
#pragma GCC system_header
#if __has_include_next(<@name@.h>)
#include_next <@name@.h>
#endif
#endif
