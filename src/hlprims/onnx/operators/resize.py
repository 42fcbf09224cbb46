"""Resize, and the Upsample of older opsets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hlprims.graph.ir import Value
from hlprims.graph.resampling import CROP, Resampling
from hlprims.onnx.operators.table import Fixed, Known, ints, operator
from hlprims.problems.checks import axis_of, one_of
from hlprims.problems.resize import scaled_size


@operator("Upsample")
def _upsample(x: Value, scales: Fixed, *, mode: str = "nearest") -> Value:
    """The nearest element lies ahead on an axis that shrinks, and behind on one that grows."""
    how = Resampling(mode.removeprefix("bi"), "asymmetric", "floor")
    if mode == "nearest":
        x = _scaled(x, replace(how, rounding="ceil"), range(x.ndim), scales.clip(max=1))
        scales = scales.clip(1)
    return _scaled(x, how, range(x.ndim), scales)


@operator("Resize")
def _resize(
    x: Value,
    roi: Fixed = None,
    scales: Fixed = None,
    sizes: Known = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    if opset < 11:
        if roi is None:
            raise ValueError("its input scales is missing")
        return _upsample(x, roi, mode=mode)  # Its second input was the scales.
    how = Resampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
    )
    resized = [axis_of(axis, x.ndim) for axis in axes] or range(x.ndim)
    if coordinate_transformation_mode == CROP:
        if roi is None or roi.size != 2 * len(resized):
            raise ValueError(f"{CROP} needs a roi of {2 * len(resized)} numbers")
        pairs = zip(resized, *roi.reshape(2, -1).tolist(), strict=True)
        region = {axis: (start, end) for axis, start, end in pairs}
        how = replace(how, region=region, fill=extrapolation_value)
    if not ints(sizes):
        if scales is None or not scales.size:
            raise ValueError("it has neither scales nor sizes")
        return _scaled(x, how, resized, scales)
    wanted = dict(zip(resized, ints(sizes), strict=True))
    if (
        one_of(
            "keep_aspect_ratio_policy",
            keep_aspect_ratio_policy,
            ("stretch", "not_larger", "not_smaller"),
        )
        == "stretch"
    ):
        return how.apply(x, wanted, {})
    ratios = [int(size) / int(x.shape[axis]) for axis, size in wanted.items()]
    scale = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
    return how.apply(
        x,
        {axis: math.floor(scale * int(x.shape[axis]) + 0.5) for axis in wanted},
        dict.fromkeys(wanted, scale),
    )


def _scaled(x: Value, how: Resampling, axes: Sequence[int], scales: Fixed) -> Value:
    """The scales are float32, in which 0.7 times 10 is 7. They stand for the shortest decimals."""
    pairs = zip(axes, scales.astype(np.float32), strict=True)
    found = {axis: _size_and_scale(x.shape[axis], scale) for axis, scale in pairs}
    return how.apply(x, *({axis: pair[i] for axis, pair in found.items()} for i in range(2)))


def _size_and_scale(size: int, scale: np.float32) -> tuple[Any, Any]:
    if float(256 * scale).is_integer():
        return scaled_size(size, float(scale)), float(scale)
    # If 1 / n was rounded up, float32's product has the same floor as a division by n.
    divisor = round(1 / float(scale)) if 0 < scale < 1 else 1
    if scale == np.float32(1 / divisor) and float(scale) > 1 / divisor and size < 2**23 - 1:
        return size // divisor, 1 / divisor
    return int(scale * np.float32(int(size))), float(str(scale))
