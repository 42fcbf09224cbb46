"""Turns a user's function of one Halide expression into data that a job can carry."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import halide as hl

from hlprims.problems.scalar import Op
from hlprims.runtime.files import scratch_folder


def trace(function: Callable[[Any], Any]) -> Op:
    bits, traced = hl.Var("bits"), hl.Func("custom")
    try:
        value = function(hl.reinterpret(hl.Float(32), bits))
        traced[bits] = hl.f32(value) if isinstance(value, int | float) else value
        if traced.types() != [hl.Float(32)]:
            raise TypeError(f"it gives {', '.join(map(str, traced.types()))}")
        pipeline = hl.Pipeline(traced)
        if pipeline.infer_arguments():
            raise TypeError("it reads a parameter or a buffer")
        stored, fingerprint = hl.serialize_pipeline(pipeline), _fingerprint(traced)
    except (hl.HalideError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"custom needs a function from one float32 Halide expression to another: {error}"
        ) from error
    return Op("custom", fingerprint=fingerprint, function=stored)


def _fingerprint(func: hl.Func) -> str:
    """Hash the function as C, since no other printed form gives every bit of its constants."""
    with scratch_folder() as folder:
        path = folder / "custom.c"
        func.compile_to_c(str(path), [], "traced", hl.Target("x86-64-linux-no_runtime-no_asserts"))
        body = path.read_text().rpartition("// produce")[2].partition("_argv(")[0]
    # Temporaries are numbered by all that the process has made, so number them afresh.
    numbers: dict[str, int] = {}
    names = r"\b_\w+|\bcustom[\w$]*"
    body = re.sub(names, lambda name: f"_{numbers.setdefault(name[0], len(numbers))}", body)
    return hashlib.sha256(body.encode()).hexdigest()
