"""What is computed: one Halide definition for each primitive and pass.

An algorithm takes a canonical problem and views of its inputs, and returns a record of named
stages. It knows no target, tile or storage order. Every Func is indexed as Halide indexes a NumPy
array, last axis first: `(N, C, D, H, W)` is `[x, y, z, c, n]`.
"""
