"""Bundles: libraries that hold a user's kernels or model, and need neither Halide nor Python.

`spec` reads a description of kernels, for which `tables` and `interface` write the C. `models` does
the same for a model, and `weights` stores its constants. `contents` turns either into files:
`toolchain` links them and `folder` puts them in place. `loading` and `loaded_model` call the result
from Python, knowing only the `manifest` and the functions that end `dispatch.c` and `model.c`.
"""
