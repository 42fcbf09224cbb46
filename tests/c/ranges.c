/* Runs the bundle "net" at every size of its range, and counts allocations. Link with --wrap. */
#include <net.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "%s: %s\n", #claim, net_error()), exit(1)))
#define REFUSED(call, text) CHECK(call == NET_BAD_ARGUMENT && strstr(net_error(), text))
#define SHAPE(...) ((const int64_t[]){__VA_ARGS__})

static _Atomic int allocations;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_aligned_alloc(size_t, size_t);
void *__wrap_malloc(size_t n) { allocations++; return __real_malloc(n); }
void *__wrap_calloc(size_t n, size_t m) { allocations++; return __real_calloc(n, m); }
void *__wrap_aligned_alloc(size_t n, size_t m) { allocations++; return __real_aligned_alloc(n, m); }

/* Each array has just the bytes that the bundle asks for, so that a sanitizer sees any overrun. */
static void run_at(net_model *model, int batch, int length) {
    CHECK(net_set_shapes(model, SHAPE(batch, length), NULL) == NET_OK);
    const net_tensor *first = net_result(model, 0), *second = net_result(model, 1);
    CHECK(first->shape[0] == batch && first->shape[1] == length && !net_result(model, 2));
    CHECK(first->bytes <= net_output(0)->bytes && second->bytes <= net_output(1)->bytes);
    int count = batch * length;
    int64_t *ids = __real_malloc(count * sizeof(int64_t)), *kept = __real_malloc(second->bytes);
    float *mask = __real_malloc(count * sizeof(float)), *y = __real_malloc(first->bytes);
    for (int i = 0; i < count; i++) ids[i] = i % 11, mask[i] = i % 3;
    CHECK(net_run(model, ids, mask, y, kept) == NET_OK);
    CHECK(second->shape[1] == count - (count + 2) / 3);
    fwrite(y, 1, first->bytes, stdout);
    free(ids), free(kept), free(mask), free(y);
}

int main(int argc, char **argv) {
    net_model *model, *clone;
    CHECK(argc == 2 && net_create(argv[1], &model) == NET_OK && net_clone(model, &clone) == NET_OK);
    CHECK(net_input(1)->shape[0] == 3 && net_input(1)->shape[1] == 20);
    CHECK(allocations > 0);
    allocations = 0;
    for (int batch = 1; batch <= 3; batch++)
        for (int length = 1; length <= 20; length++) run_at(model, batch, length);
    CHECK(allocations == 0);

    REFUSED(net_run(clone, NULL, NULL, NULL, NULL), "shapes have not been set");
    REFUSED(net_set_shapes(model, SHAPE(1, 21), NULL), "axis 1 of 'ids' is 21, but must be 1 to 20");
    REFUSED(net_run(model, NULL, NULL, NULL, NULL), "shapes have not been set");
    CHECK(!net_result(model, 0) && !net_result(NULL, 0));
    REFUSED(net_set_shapes(model, SHAPE(INT64_MIN, 1), NULL), "axis 0 of 'ids'");
    REFUSED(net_set_shapes(model, NULL, SHAPE(1, 1)), "null");
    REFUSED(net_set_shapes(NULL, SHAPE(1, 1), NULL), "null");
    REFUSED(net_set_shapes(model, SHAPE(2, 5), SHAPE(2, 6)),
            "axis 1 of 'mask' is 6, but must equal axis 1 of 'ids', which is 5");
    net_destroy(model);
    net_destroy(clone);
}
