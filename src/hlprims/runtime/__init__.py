"""Loading, calling and keeping compiled kernels. Nothing here knows Halide or any primitive."""
