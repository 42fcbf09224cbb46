/* Runs the bundle of kernels.toml on images of several sizes, and checks it against plain loops. */
#include <mynet.h>

#include <stdio.h>
#include <stdlib.h>

enum { INPUTS = 12, OUTPUTS = 40, KERNEL = 3 };

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) exit(EXIT_FAILURE);
    return memory;
}

/* Sums of small integers are exact, so every target must give the very same result. */
static float *small_integers(size_t count) {
    float *values = allocate(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = (float)(rand() % 9 - 4);
    return values;
}

static void check(int code) {
    if (code == MYNET_OK) return;
    fprintf(stderr, "error %d: %s\n", code, mynet_error());
    exit(code);
}

static float expected(const float *x, const float *w, float bias, int height, int width, int row,
                      int column) {
    float sum = bias;
    for (int i = 0; i < KERNEL; i++)
        for (int j = 0; j < KERNEL; j++) {
            int r = row + i - 1, c = column + j - 1;
            if (r < 0 || r >= height || c < 0 || c >= width) continue;
            for (int ic = 0; ic < INPUTS; ic++)
                sum += x[(r * width + c) * INPUTS + ic] * w[(ic * KERNEL + i) * KERNEL + j];
        }
    return sum > 0 ? sum : 0;
}

int main(void) {
    enum { FILTER = INPUTS * KERNEL * KERNEL };
    float *w = small_integers(OUTPUTS * FILTER), *bias = small_integers(OUTPUTS);
    int all_wrong = 0;

    /* Pack the weights once. If the CPU is too old, the size is 0 and packing says why. */
    void *packed = malloc(mynet_edge_packed_w_bytes());
    check(mynet_edge_pack_w(w, packed));
    printf("target %s\n", mynet_target());

    const int sizes[][2] = {{20, 20}, {1, 1}, {7, 45}};
    for (int i = 0; i < 3; i++) {
        int height = sizes[i][0], width = sizes[i][1], shape[4], wrong = 0;
        check(mynet_edge_y_shape(1, height, width, shape));
        int count = shape[0] * shape[1] * shape[2] * shape[3];
        float *x = small_integers(height * width * INPUTS), *y = allocate(count * sizeof *y);

        check(mynet_edge_packed(1, height, width, x, packed, bias, y));

        for (int k = 0; k < count; k++) {
            int oc = k % OUTPUTS, column = k / OUTPUTS % width, row = k / OUTPUTS / width;
            wrong += y[k] != expected(x, w + oc * FILTER, bias[oc], height, width, row, column);
        }
        printf("%dx%d: %d of %d right\n", height, width, count - wrong, count);
        all_wrong += wrong;
        free(x);
        free(y);
    }
    free(packed);
    free(bias);
    free(w);
    return all_wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
