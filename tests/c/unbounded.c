/* Runs the bundle "net", which fills an array of any shape with the negative of a number. */
#include <net.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "%s: %s\n", #claim, net_error()), exit(1)))
#define SHAPE(...) ((const int64_t[]){__VA_ARGS__})

static const float x = 2;

static const float *filled(net_model *model, int64_t rows, int64_t columns) {
    const float *y;
    CHECK(net_run(model, &x, SHAPE(rows, columns), &y) == NET_OK);
    const net_tensor *result = net_result(model, 0);
    CHECK(result->shape[0] == rows && result->shape[1] == columns);
    CHECK(result->bytes == rows * columns * sizeof *y);
    for (int64_t i = 0; i < rows * columns; i++) CHECK(y[i] == -x);
    return y;
}

static void refused(net_model *model, int64_t rows, int64_t columns) {
    const float *y;
    CHECK(net_run(model, &x, SHAPE(rows, columns), &y) == NET_KERNEL_FAILED);
    CHECK(strstr(net_error(), "too large") && net_result(model, 0)->shape[0] == -1);
}

int main(int argc, char **argv) {
    net_model *model, *clone;
    CHECK(argc == 2 && net_create(argv[1], &model) == NET_OK && net_clone(model, &clone) == NET_OK);
    CHECK(net_output(0)->shape[0] == -1 && net_output(0)->bytes == 0);
    const float *kept = filled(clone, 2, 3);
    filled(model, 3, 5), filled(model, 3000, 3000), filled(model, 0, 7), filled(model, 1, 1);
    refused(model, 1 << 30, 1), refused(model, 1 << 20, 1 << 20), refused(model, INT64_MAX, INT64_MAX);
    refused(model, -3, 1);
    filled(model, 5, 3);
    CHECK(kept[5] == -x);
    const float *lent = filled(model, 2, 2), *y;
    CHECK(net_run(model, lent, SHAPE(900, 900), &y) == NET_BAD_ARGUMENT && strstr(net_error(), "copy"));
    CHECK(net_run(model, kept, SHAPE(1, 1), &y) == NET_OK && *y == x);
    CHECK(net_run(model, &x, SHAPE(1, 1), NULL) == NET_BAD_ARGUMENT);
    net_destroy(model);
    net_destroy(clone);
}
