/* The checks that a pipeline can fail. Each records a message and returns; none aborts. */
#include "runtime.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int hlp_fail(hlp_call *call, int code, const char *format, ...) {
    if (call && !atomic_flag_test_and_set(&call->failed)) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(call->message, sizeof call->message, format, arguments);
        va_end(arguments);
    }
    return code;
}

void halide_error(void *call, const char *message) { hlp_fail(call, HLP_ERROR, "%s", message); }

int halide_error_out_of_memory(void *call) {
    return hlp_fail(call, HLP_OUT_OF_MEMORY, "out of memory for a kernel's scratch");
}

int halide_error_constraint_violated(void *call, const char *name, int value,
                                     const char *expected_name, int expected) {
    (void)expected_name;
    return hlp_fail(call, HLP_ERROR, "%s is %d, but the kernel needs %d", name, value, expected);
}

int halide_error_access_out_of_bounds(void *call, const char *name, int axis, int first, int last,
                                      int first_valid, int last_valid) {
    return hlp_fail(call, HLP_ERROR, "%s is accessed from %d to %d on axis %d, but holds %d to %d",
                    name, first, last, axis, first_valid, last_valid);
}

int halide_error_requirement_failed(void *call, const char *condition, const char *message) {
    int length = strcspn(message, "\n");
    return hlp_fail(call, HLP_ERROR, "%.*s", length ?: INT_MAX, length ? message : condition);
}

/* The others begin with the name of what failed, and their further arguments add little. */
#define CHECK(check, complaint)                                    \
    int halide_error_##check(void *call, const char *name) {       \
        return hlp_fail(call, HLP_ERROR, "%s " complaint, name);   \
    }

CHECK(bad_dimensions, "has the wrong number of dimensions")
CHECK(bad_extern_fold, "is folded wrongly")
CHECK(bad_fold, "is folded wrongly")
CHECK(bad_type, "has the wrong type")
CHECK(buffer_allocation_too_large, "is too large")
CHECK(buffer_argument_is_null, "is null")
CHECK(buffer_extents_negative, "has a negative extent")
CHECK(buffer_extents_too_large, "has too many elements")
CHECK(constraints_make_required_region_smaller, "is smaller than the region that is needed")
CHECK(device_dirty_with_no_device_support, "is on a device")
CHECK(explicit_bounds_too_small, "has bounds that are too small")
CHECK(fold_factor_too_small, "is folded too tightly")
CHECK(host_is_null, "has no data")
CHECK(specialize_fail, "has no specialisation")
CHECK(split_factor_not_positive, "is split by less than one")
CHECK(storage_bound_too_small, "has storage that is too small")
CHECK(unaligned_host_ptr, "is misaligned")
