/* Checks a call's arguments, packs what needs it and runs the kernel. */
#include "dispatch.h"

#include <string.h>

/* One call of one kernel on one target. */
typedef struct {
    const hlp_kernel *kernel;
    const hlp_variant *variant;
    const int *sizes;
    hlp_call *call;
} context;

typedef struct {
    int64_t given, packed;
} span;

static int execute(const context *c, const hlp_program *program, void *const *arrays) {
    int64_t sizes[program->sizes + 1];
    for (int i = 0; i < program->given; i++) sizes[i] = c->sizes[i];
    if (hlp_measure(program, sizes) < 0)
        return hlp_fail(c->call, BAD_ARGUMENT, "these sizes together are past the kernel's limits");
    int error = hlp_execute(program, sizes, &(hlp_context){arrays, c->call});
    if (error == HLP_BAD_SIZES) return BAD_ARGUMENT;
    return !error ? OK : error == HLP_OUT_OF_MEMORY ? OUT_OF_MEMORY : KERNEL_FAILED;
}

/* Run a program that writes numbers. */
static int measure(const context *c, const hlp_program *program, void *numbers) {
    for (int i = 0; i < c->kernel->sizes; i++) {
        const hlp_size *size = &c->kernel->size[i];
        if (c->sizes[i] < size->least || c->sizes[i] > size->most)
            return hlp_fail(c->call, BAD_ARGUMENT, "%s must be from %d to %d, not %d", size->label,
                            size->least, size->most, c->sizes[i]);
    }
    return execute(c, program, &numbers);
}

/* An empty array may be null. */
static int check_pointer(const context *c, int index, const void *array, int64_t bytes) {
    const hlp_argument *argument = &c->variant->arguments[index];
    if (bytes && !array) return hlp_fail(c->call, BAD_ARGUMENT, "%s is null", argument->name);
    if (bytes && (uintptr_t)array % argument->width)
        return hlp_fail(c->call, BAD_ARGUMENT, "%s is not aligned for its type", argument->name);
    return OK;
}

static int overlap(const void *a, int64_t a_bytes, const void *b, int64_t b_bytes) {
    uintptr_t first = (uintptr_t)a, second = (uintptr_t)b;
    return a_bytes && b_bytes && first < second + b_bytes && second < first + a_bytes;
}

/* A packed buffer is a stamp and then, on the next cache line, the array. So it may come from
 * malloc, and one that was packed for something else is an error and not a wrong result. */
enum { STAMP_ROOM = 2 * CACHE_LINE };

static uint64_t stamp(const context *c, int index, const span *bytes, const void *buffer) {
    uint64_t hash = c->variant->fingerprint + CACHE_LINE * index + (uintptr_t)buffer % CACHE_LINE;
    for (int i = 0; i < c->kernel->sizes; i++)
        if (c->variant->arguments[index].sized >> i & 1) hash = hash * 0x100000001b3 + c->sizes[i];
    return hash + bytes->given;
}

static void *past_stamp(const void *buffer) {
    return (void *)(((uintptr_t)buffer + sizeof(uint64_t) + CACHE_LINE - 1) & -(uintptr_t)CACHE_LINE);
}

static size_t packed_bytes(const context *c, int index) {
    span spans[c->kernel->inputs + c->kernel->outputs];
    return measure(c, &c->variant->spans, spans) ? 0 : spans[index].packed + STAMP_ROOM;
}

static int pack(const context *c, int index, const void *given, void *buffer) {
    const hlp_argument *argument = &c->variant->arguments[index];
    span spans[c->kernel->inputs + c->kernel->outputs], *bytes = &spans[index];
    if (measure(c, &c->variant->spans, spans) || check_pointer(c, index, given, bytes->given))
        return BAD_ARGUMENT;
    if (!buffer || overlap(given, bytes->given, buffer, bytes->packed + STAMP_ROOM))
        return hlp_fail(c->call, BAD_ARGUMENT, "the packed %s needs memory of its own", argument->name);

    void *ends[] = {(void *)given, past_stamp(buffer)};
    int error = argument->pack.code ? execute(c, &argument->pack, ends) : OK;
    if (!argument->pack.code && bytes->given) memcpy(ends[1], given, bytes->given);
    uint64_t mark = error ? 0 : stamp(c, index, bytes, buffer);
    memcpy(buffer, &mark, sizeof mark);
    return error;
}

static int check_stamp(const context *c, int index, const span *bytes, const void *buffer) {
    uint64_t mark = stamp(c, index, bytes, buffer);
    if (buffer && memcmp(buffer, &mark, sizeof mark) == 0) return OK;
    return hlp_fail(c->call, BAD_ARGUMENT,
                    "%s was not packed for this kernel, CPU, size and address; pack it again",
                    c->variant->arguments[index].name);
}

static int run(const context *c, uint64_t packed, void *const *given) {
    const hlp_argument *arguments = c->variant->arguments;
    int inputs = c->kernel->inputs, count = inputs + c->kernel->outputs;
    span spans[count];
    void *arrays[count], *scratch[count];
    int64_t bytes[count];
    if (measure(c, &c->variant->spans, spans)) return BAD_ARGUMENT;
    for (int i = 0; i < count; i++) {
        int is_packed = packed >> i & 1;
        if (is_packed ? check_stamp(c, i, &spans[i], given[i])
                      : check_pointer(c, i, given[i], spans[i].given))
            return BAD_ARGUMENT;
        arrays[i] = is_packed ? past_stamp(given[i]) : given[i];
        bytes[i] = is_packed ? spans[i].packed : spans[i].given;
        for (int other = 0; other < i && i >= inputs; other++) {
            int itself = given[other] == given[i] && bytes[other] == bytes[i];
            if (overlap(arrays[other], bytes[other], arrays[i], bytes[i]) &&
                !(itself && arguments[other].in_place))
                return hlp_fail(c->call, BAD_ARGUMENT, "%s overlaps %s; give it memory of its own",
                                arguments[i].name, arguments[other].name);
        }
    }
    for (int i = 0; i < c->kernel->sizes; i++) {
        if (c->sizes[i] || !c->kernel->size[i].empties) continue;
        for (int out = inputs; out < count; out++)
            if (bytes[out]) memset(arrays[out], 0, bytes[out]);
        return OK;
    }

    int held = 0, error = OK;
    for (int i = 0; i < inputs && !error; i++) {
        if (packed >> i & 1 || !arguments[i].pack.code) continue;
        if ((arrays[i] = halide_malloc(c->call, spans[i].packed))) scratch[held++] = arrays[i];
        error = arrays[i] ? execute(c, &arguments[i].pack, (void *[]){given[i], arrays[i]})
                          : hlp_fail(c->call, OUT_OF_MEMORY, "out of memory for packed weights");
    }
    if (!error) error = execute(c, &c->variant->run, arrays);
    while (held) halide_free(c->call, scratch[--held]);
    return error;
}

/* The interface for C. */

static int open_call(context *c) {
    int target;
    int error = hlp_choose_target(c->call, &target);
    if (!error) c->variant = &c->kernel->variant[target];
    return error;
}

static int close_call(const context *c, int error) {
    return hlp_report(c->kernel->name, c->call, error);
}

#define CONTEXT {kernel, NULL, sizes, &(hlp_call){ATOMIC_FLAG_INIT, ""}}

int hlp_run(const hlp_kernel *kernel, const int *sizes, uint64_t packed, void *const *arrays) {
    context c = CONTEXT;
    return close_call(&c, open_call(&c) ?: run(&c, packed, arrays));
}

int hlp_pack(const hlp_kernel *kernel, const int *sizes, int input, const void *given, void *packed) {
    context c = CONTEXT;
    return close_call(&c, open_call(&c) ?: pack(&c, input, given, packed));
}

size_t hlp_packed_bytes(const hlp_kernel *kernel, const int *sizes, int input) {
    context c = CONTEXT;
    size_t bytes = open_call(&c) ? 0 : packed_bytes(&c, input);
    close_call(&c, !bytes);
    return bytes;
}

int hlp_shape(const hlp_kernel *kernel, const int *sizes, int output, int *shape) {
    context c = CONTEXT;
    return close_call(&c, shape ? measure(&c, &kernel->shapes[output], shape)
                                : hlp_fail(c.call, BAD_ARGUMENT, "shape is null"));
}

/* The interface for Python, in format 1. Later releases load today's bundles through it, so it is
 * frozen, together with the layouts of hlp_call and hlp_buffer and the order of the targets. The
 * names get the bundle's as a prefix. */

typedef struct {
    int32_t kernel, target;
    int32_t input;      /* the one to pack or to measure, or -1 to run the kernel */
    uint32_t packed[2]; /* a bit for each input that is given packed */
    int32_t sizes[];
} request;

static context requested(const request *r, hlp_call *call) {
    const hlp_kernel *kernel = &hlp_kernels[r->kernel];
    return (context){kernel, &kernel->variant[r->target], r->sizes, call};
}

void hlp_format1_share_pool(hlp_parallel_for *theirs) { hlp_pool = theirs; }

size_t hlp_format1_packed_bytes(const request *r) {
    context c = requested(r, NULL);
    return packed_bytes(&c, r->input);
}

/* Called like a pipeline: with the call's record, and buffers for the request and for each array. */
int hlp_format1_call(void **arguments) {
    const request *r = ((hlp_buffer *)arguments[1])->host;
    context c = requested(r, *(hlp_call **)arguments[0]);
    int count = r->input < 0 ? c.kernel->inputs + c.kernel->outputs : 2;
    void *arrays[count];
    for (int i = 0; i < count; i++) arrays[i] = ((hlp_buffer *)arguments[i + 2])->host;
    int error = r->input < 0 ? run(&c, r->packed[0] | (uint64_t)r->packed[1] << 32, arrays)
                             : pack(&c, r->input, arrays[0], arrays[1]);
    return error == OUT_OF_MEMORY ? HLP_OUT_OF_MEMORY : -error;
}
