"""Pooling over regions of interest."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from hlprims.engine.arrays import Array, dtype_of
from hlprims.engine.memory import layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import checked_shape, flag, gradient_layout
from hlprims.ops.roi.entry import ROI_ALIGN, ROI_POOL, ROI_POOL_BACKWARD
from hlprims.problems.checks import real
from hlprims.problems.roi import RoiAlign, RoiPool, RoiPoolBackward
from hlprims.problems.types import FLOATS
from hlprims.problems.window import PerAxis, per_axis


@primitive
def roi_pool(
    x: Any,
    rois: Any,
    output_size: PerAxis,
    *,
    spatial_scale: float = 1.0,
    method: str = "max",
    edges: str = "exact",
    return_indices: bool = False,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Pool boxes of `x` (N, C, H, W) into (R, C, *output_size), in float32 or bfloat16.

    A row of `rois` is (image, x1, y1, x2, y2), and image -1 ends the list. "max" scales a box by
    `spatial_scale`, cuts it into bins and takes the largest value in each. Its `edges` are
    "exact", or "float" as in torchvision. "bilinear" takes coordinates from 0 to 1 and
    interpolates one sample for each element.
    """
    options = (output_size, spatial_scale, method, edges, return_indices)
    return Request(ROI_POOL, _forward, {"x": x, "rois": rois}, options, out, isa, schedule)


@primitive
def roi_pool_backward(
    dy: Any,
    rois: Any,
    input_shape: Sequence[int],
    *,
    indices: Any = None,
    spatial_scale: float = 1.0,
    method: str = "max",
    edges: str = "exact",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return the gradient of `roi_pool`'s input, from that of its result.

    "max" needs the `indices` of the forward pass. One outside the image passes no gradient.
    """
    arrays = {"dy": dy, "rois": rois} | ({} if indices is None else {"indices": indices})
    options = (input_shape, spatial_scale, method, edges)
    return Request(ROI_POOL_BACKWARD, _backward, arrays, options, out, isa, schedule)


@primitive
def roi_align(
    x: Any,
    rois: Any,
    output_size: PerAxis,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    method: str = "bilinear",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Average a grid of bilinear samples in each bin of each box, as torchvision does.

    `x`, `rois` and the result are as in `roi_pool`. A bin has `sampling_ratio` samples along each
    side, or with 0 as many as it is long. `aligned` shifts the boxes by half an element.
    `method="max"` is ONNX's mode of that name: the largest weighted neighbour of any sample.
    """
    options = (output_size, spatial_scale, sampling_ratio, aligned, method)
    return Request(ROI_ALIGN, _align, {"x": x, "rois": rois}, options, out, isa, schedule)


def _align(
    arrays: Mapping[str, Array],
    output_size: PerAxis,
    spatial_scale: float,
    ratio: int,
    aligned: bool,
    method: str,
) -> RoiAlign:
    pool = _forward(arrays, output_size, spatial_scale, method, "exact", False)
    given = {each.name: getattr(pool, each.name) for each in fields(pool)}
    return RoiAlign(**given, sampling_ratio=ratio, aligned=flag("aligned", aligned))


def _forward(
    arrays: Mapping[str, Array],
    output_size: PerAxis,
    spatial_scale: float,
    method: str,
    edges: str,
    return_indices: bool,
) -> RoiPool:
    x = arrays["x"]
    batch, channels, height, width = _four_axes("x", x.shape)
    rows, columns = per_axis("output_size", output_size, 2)
    return RoiPool(
        *(channels, (height, width), (rows, columns), _count(arrays["rois"]), method, edges),
        spatial_scale=real("spatial_scale", spatial_scale),
        indices=flag("return_indices", return_indices),
        layout=layout_of(x),
        dtype=dtype_of("x", x, FLOATS),
        batch=batch,
    )


def _backward(
    arrays: Mapping[str, Array], input_shape: Any, spatial_scale: float, method: str, edges: str
) -> RoiPoolBackward:
    dy = arrays["dy"]
    batch, channels, height, width = _four_axes(
        "input_shape", checked_shape("input_shape", input_shape)
    )
    if dy.ndim != 4 or 0 in dy.shape[2:]:
        raise ValueError(f"dy must have shape (R, C, *output_size), not {dy.shape}")
    if method == "max" and "indices" not in arrays:
        raise ValueError("method 'max' needs indices=, from roi_pool(..., return_indices=True)")
    bins = (dy.shape[2], dy.shape[3])
    return RoiPoolBackward(
        *(channels, (height, width), bins, _count(arrays["rois"]), method, edges),
        spatial_scale=real("spatial_scale", spatial_scale),
        indices="indices" in arrays,
        layout=gradient_layout(arrays),
        dtype=dtype_of("dy", dy, FLOATS),
        batch=batch,
    )


def _four_axes(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 4:
        raise ValueError(f"{name} must have shape (N, C, H, W), not {shape}")
    return shape


def _count(rois: Array) -> int:
    if rois.dtype.kind not in "iuf" and rois.dtype.name != "bfloat16":
        raise TypeError(f"rois must hold real numbers, not {rois.dtype.name}")
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(
            f"rois must have shape (R, 5), with rows (image, x1, y1, x2, y2), not {rois.shape}"
        )
    return rois.shape[0]
