/* What Halide's print and require call. Each formatter appends at `at`, and returns the new end. */
#include "runtime.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

__attribute__((format(printf, 3, 4))) static char *append(char *at, char *end, const char *format,
                                                          ...) {
    if (at >= end) return at;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(at, end - at, format, arguments);
    va_end(arguments);
    return length < end - at ? at + length : end;
}

char *halide_string_to_string(char *at, char *end, const char *text) {
    return append(at, end, "%s", text);
}

char *halide_int64_to_string(char *at, char *end, int64_t value, int digits) {
    return append(at, end, "%0*" PRId64, digits, value);
}

char *halide_uint64_to_string(char *at, char *end, uint64_t value, int digits) {
    return append(at, end, "%0*" PRIu64, digits, value);
}

char *halide_double_to_string(char *at, char *end, double value, int scientific) {
    return append(at, end, scientific ? "%e" : "%f", value);
}

char *halide_pointer_to_string(char *at, char *end, const void *pointer) {
    return append(at, end, "%p", pointer);
}

void halide_print(void *call, const char *text) {
    (void)call;
    fputs(text, stderr);
}
