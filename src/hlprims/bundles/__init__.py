"""Bundles: libraries that hold a user's kernels, and need neither Halide nor Python.

`spec` reads a description and `building` turns it into files: `tables` and `interface` write the C
around the kernels, `toolchain` links it and `folder` puts it in place. `loading` calls the result
from Python, knowing only the `manifest` and the three functions that end `templates/dispatch.c`.
"""
