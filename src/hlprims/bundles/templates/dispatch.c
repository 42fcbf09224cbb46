/* Checks a call's arguments, packs what needs it and runs the kernel. */
#include "dispatch.h"

#include <string.h>

static const _Alignas(CACHE_LINE) char nothing[CACHE_LINE];

/* One call of one kernel on one target. */
typedef struct {
    const hlp_kernel *kernel;
    const hlp_variant *variant;
    const int *sizes;
    hlp_call *call;
} context;

/* An array at this call's sizes. */
typedef struct {
    hlp_buffer buffer;
    hlp_dimension dim[HLP_MAX_RANK];
    size_t bytes;
} view;

/* Return the extent, or -1 if it is past 32 bits. */
static int evaluate(const hlp_extent *extent, const int *sizes) {
    int64_t length = extent->scale;
    for (const hlp_stair *s = extent->stairs; s < extent->stairs + extent->count; s++)
        if ((length *= ((int64_t)sizes[s->size] + s->offset) / s->divisor) > INT32_MAX) return -1;
    return (int)((length + extent->step - 1) / extent->step);
}

static int check_sizes(const context *c) {
    for (int i = 0; i < c->kernel->sizes; i++) {
        const hlp_size *size = &c->kernel->size[i];
        if (c->sizes[i] < size->least || c->sizes[i] > size->most)
            return hlp_fail(c->call, BAD_ARGUMENT, "%s must be from %d to %d, not %d", size->label,
                            size->least, size->most, c->sizes[i]);
    }
    return OK;
}

static int look(const context *c, int index, int packed, const void *host, view *v) {
    const hlp_argument *argument = &c->variant->arguments[index];
    const hlp_array *array = packed && argument->pack ? &argument->packed : &argument->given;
    int64_t stride = 1, span = 1;
    for (int i = 0; i < array->rank; i++) {
        int extent = evaluate(&array->extents[i], c->sizes);
        stride += array->extents[i].gap;
        if (stride < array->extents[i].pitch) stride = array->extents[i].pitch;
        if (extent < 0 || stride > INT32_MAX)
            return hlp_fail(c->call, BAD_ARGUMENT, "%s is too large at these sizes", argument->name);
        v->dim[i] = (hlp_dimension){0, extent, (int32_t)stride, 0};
        span = span && extent ? span + (extent - 1) * stride : 0;
        stride *= extent;
    }
    /* An empty array may be null, which Halide would refuse. */
    v->buffer = (hlp_buffer){.host = span ? (void *)host : (void *)nothing,
                             .type = {array->code, array->bits, 1},
                             .dimensions = array->rank, .dim = v->dim};
    if (__builtin_mul_overflow(span, array->bits / 8, &v->bytes) || v->bytes > SIZE_MAX / 4)
        return hlp_fail(c->call, BAD_ARGUMENT, "%s is too large at these sizes", argument->name);
    return OK;
}

static int check_pointer(const context *c, int index, const view *v) {
    const char *name = c->variant->arguments[index].name;
    if (!v->buffer.host) return hlp_fail(c->call, BAD_ARGUMENT, "%s is null", name);
    if ((uintptr_t)v->buffer.host % (v->buffer.type.bits / 8))
        return hlp_fail(c->call, BAD_ARGUMENT, "%s is not aligned for its type", name);
    return OK;
}

static int overlap(const view *a, const view *b) {
    uintptr_t first = (uintptr_t)a->buffer.host, second = (uintptr_t)b->buffer.host;
    return a->bytes && b->bytes && first < second + b->bytes && second < first + a->bytes;
}

static int invoke(const context *c, hlp_pipeline pipeline, view *views, int count) {
    void *arguments[HLP_MAX_ARRAYS + 1] = {(void *)&c->call};
    for (int i = 0; i < count; i++) arguments[i + 1] = &views[i].buffer;
    int error = pipeline(arguments);
    return !error ? OK : error == HLP_OUT_OF_MEMORY ? OUT_OF_MEMORY : KERNEL_FAILED;
}

/* A packed buffer is a stamp and then, on the next cache line, the array. So it may come from
 * malloc, and one that was packed for something else is an error and not a wrong result. */
static uint64_t stamp(const context *c, int index, const view *v, const void *buffer) {
    uint64_t hash = c->variant->fingerprint + CACHE_LINE * index + (uintptr_t)buffer % CACHE_LINE;
    const hlp_array *given = &c->variant->arguments[index].given;
    for (int i = 0; i < given->rank; i++)
        hash = hash * 0x100000001b3 + evaluate(&given->extents[i], c->sizes);
    return hash + v->bytes;
}

static void *past_stamp(const void *buffer) {
    return (void *)(((uintptr_t)buffer + sizeof(uint64_t) + CACHE_LINE - 1) & -(uintptr_t)CACHE_LINE);
}

static size_t packed_bytes(const context *c, int index) {
    view packed;
    if (check_sizes(c) || look(c, index, 1, NULL, &packed)) return 0;
    return packed.bytes + 2 * CACHE_LINE;
}

static int pack(const context *c, int index, const void *given, void *buffer) {
    const hlp_argument *argument = &c->variant->arguments[index];
    view v[2];
    if (check_sizes(c) || look(c, index, 0, given, &v[0]) || check_pointer(c, index, &v[0]) ||
        look(c, index, 1, past_stamp(buffer), &v[1]))
        return BAD_ARGUMENT;
    view whole = {.buffer.host = buffer, .bytes = packed_bytes(c, index)};
    if (!buffer || overlap(&v[0], &whole))
        return hlp_fail(c->call, BAD_ARGUMENT, "the packed %s needs memory of its own", argument->name);

    int error = OK;
    if (v[0].bytes && argument->pack) error = invoke(c, argument->pack, v, 2);
    if (v[0].bytes && !argument->pack) memcpy(v[1].buffer.host, given, v[0].bytes);
    uint64_t mark = error ? 0 : stamp(c, index, &v[1], buffer);
    memcpy(buffer, &mark, sizeof mark);
    return error;
}

static int look_at_packed(const context *c, int index, const void *buffer, view *v) {
    if (look(c, index, 1, past_stamp(buffer), v)) return BAD_ARGUMENT;
    uint64_t mark = stamp(c, index, v, buffer);
    if (buffer && memcmp(buffer, &mark, sizeof mark) == 0) return OK;
    return hlp_fail(c->call, BAD_ARGUMENT,
                    "%s was not packed for this kernel, CPU, size and address; pack it again",
                    c->variant->arguments[index].name);
}

static int look_at_all(const context *c, uint64_t packed, void *const *arrays, view *views) {
    const hlp_argument *arguments = c->variant->arguments;
    int inputs = c->kernel->inputs, count = inputs + c->kernel->outputs;
    if (check_sizes(c)) return BAD_ARGUMENT;
    for (int i = 0; i < count; i++) {
        view *v = &views[i];
        if (packed >> i & 1 ? look_at_packed(c, i, arrays[i], v)
                            : look(c, i, 0, arrays[i], v) || check_pointer(c, i, v))
            return BAD_ARGUMENT;
        for (int other = 0; other < i && i >= inputs; other++) {
            int itself = arrays[other] == arrays[i] && views[other].bytes == v->bytes;
            if (overlap(&views[other], v) && !(itself && arguments[other].in_place))
                return hlp_fail(c->call, BAD_ARGUMENT, "%s overlaps %s; give it memory of its own",
                                arguments[i].name, arguments[other].name);
        }
    }
    return OK;
}

static int run(const context *c, uint64_t packed, void *const *arrays) {
    int inputs = c->kernel->inputs, count = inputs + c->kernel->outputs;
    view views[count];
    if (look_at_all(c, packed, arrays, views)) return BAD_ARGUMENT;
    for (int i = 0; i < c->kernel->sizes; i++) {
        if (c->sizes[i] || !c->kernel->size[i].empties) continue;
        for (view *out = views + inputs; out < views + count; out++)
            memset(out->buffer.host, 0, out->bytes);
        return OK;
    }

    void *scratch[HLP_MAX_ARRAYS];
    int held = 0, error = OK;
    for (int i = 0; i < inputs && !error; i++) {
        if (packed >> i & 1 || !c->variant->arguments[i].pack) continue;
        size_t bytes = packed_bytes(c, i);
        void *buffer = bytes ? halide_malloc(c->call, bytes) : NULL;
        if (buffer) scratch[held++] = buffer;
        error = buffer ? pack(c, i, arrays[i], buffer)
                       : hlp_fail(c->call, OUT_OF_MEMORY, "out of memory for packed weights");
        if (!error) error = look_at_packed(c, i, buffer, &views[i]);
    }
    if (!error) error = invoke(c, c->variant->pipeline, views, count);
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

int hlp_shape(const hlp_kernel *kernel, const int *sizes, const hlp_array *logical, int *shape) {
    context c = CONTEXT;
    int error = shape ? check_sizes(&c) : hlp_fail(c.call, BAD_ARGUMENT, "shape is null");
    for (int i = 0; i < logical->rank && !error; i++)
        shape[i] = evaluate(&logical->extents[logical->rank - 1 - i], sizes);
    return close_call(&c, error);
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
    void *arrays[HLP_MAX_ARRAYS] = {0};
    int count = r->input < 0 ? c.kernel->inputs + c.kernel->outputs : 2;
    for (int i = 0; i < count; i++) arrays[i] = ((hlp_buffer *)arguments[i + 2])->host;
    int error = r->input < 0 ? run(&c, r->packed[0] | (uint64_t)r->packed[1] << 32, arrays)
                             : pack(&c, r->input, arrays[0], arrays[1]);
    return error == OUT_OF_MEMORY ? HLP_OUT_OF_MEMORY : -error;
}
