"""Resampling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hlprims.engine.arrays import Array, typed
from hlprims.engine.memory import layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import data_type
from hlprims.ops.resize.entry import RESIZE
from hlprims.problems import activations
from hlprims.problems.checks import real
from hlprims.problems.resize import Resize
from hlprims.problems.tensor import Tensor
from hlprims.problems.types import FLOATS
from hlprims.problems.window import PerAxis, per_axis


@primitive
def resize(
    x: Any,
    size: PerAxis | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Resample `x` (N, C, *spatial) to `size`, or by `scale`: one number, or one for each axis.

    `mode` is "nearest" or "linear". `coordinates` is "half_pixel", "pytorch_half_pixel",
    "align_corners" or "asymmetric", as in ONNX. A `Quantized` keeps its scale and zero point.
    """
    return Request(RESIZE, describe, {"x": x}, (size, scale, mode, coordinates), out, isa, schedule)


def describe(arrays: Mapping[str, Array], size: PerAxis | None, scale: Any, *how: str) -> Resize:
    x, rank = arrays["x"], arrays["x"].ndim - 2
    activations.check_rank("x", x.shape)
    data_type("x", x, FLOATS)
    if (size is None) == (scale is None):
        raise ValueError("give either size or scale, and not both")
    if np.shape(scale) not in ((), (rank,)):
        raise ValueError(f"scale must be one number or {rank} of them, not {scale!r}")
    sizes = () if size is None else per_axis("size", size, rank)
    scales = (
        ()
        if scale is None
        else tuple(real("scale", s) for s in np.broadcast_to(scale, rank).tolist())
    )
    problem = Resize.of(typed(Tensor("x", x.shape, layout_of(x)), x), sizes, scales, *how)
    return replace(problem, y=replace(problem.y, layout=layout_of(arrays.get("out", x))))
