"""What is computed: one Halide definition for each primitive and pass.

Each file starts with its formula. An algorithm takes a canonical problem and its inputs, and
returns a record of named stages. It knows no target, tile or storage order. Where the inputs can be
read in several ways that give the same values, the schedule has already chosen one of the `forms`.

Every Func is indexed as Halide indexes a NumPy array, last axis first: `(N, C, D, H, W)` is
`[x, y, z, c, n]`.
"""
