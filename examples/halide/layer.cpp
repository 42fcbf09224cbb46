// Packs weights once and convolves, with two pipelines that add_halide_library made.
#include "conv.h"
#include "pack.h"

#include <HalideBuffer.h>

#include <cstdio>
#include <vector>

using Buffer = Halide::Runtime::Buffer<float>;

// A pipeline's estimates are the extents of its problem. Packed ones differ between targets.
static Buffer allocate(const halide_filter_metadata_t *pipeline, int index) {
    const halide_filter_argument_t &argument = pipeline->arguments[index];
    std::vector<int> extents;
    for (int d = 0; d < argument.dimensions; d++)
        extents.push_back(static_cast<int>(*argument.buffer_estimates[2 * d + 1]));
    return Buffer(extents);
}

int main() {
    Buffer w = allocate(pack_metadata(), 0), packed = allocate(pack_metadata(), 1);
    Buffer x(8, 6, 6, 1, 1), bias(16), y(16, 6, 6, 1, 1);  // channel, x, y, z, image
    x.fill(1);
    w.fill(1);
    bias.fill(1);
    if (pack(w, packed) != 0 || conv(x, packed, bias, y) != 0) return 1;
    std::printf("corner %g, middle %g\n", y(0, 0, 0, 0, 0), y(15, 3, 3, 0, 0));
}
