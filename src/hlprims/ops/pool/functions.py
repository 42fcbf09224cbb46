"""Max and average pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlprims.engine.arrays import Array, dtype_of
from hlprims.engine.memory import layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import checked_shape, data_type, flag, gradient_layout
from hlprims.ops.pool.entry import AVG_POOL, AVG_POOL_BACKWARD, MAX_POOL, MAX_POOL_BACKWARD
from hlprims.problems import activations
from hlprims.problems import window as windows
from hlprims.problems.pool import (
    AvgPool,
    AvgPoolBackward,
    MaxPool,
    MaxPoolBackward,
    tap_type,
)
from hlprims.problems.types import FLOATS
from hlprims.problems.window import Padding, PerAxis, Window

Geometry = tuple[PerAxis, PerAxis | None, Padding, PerAxis, bool]
"""The arguments kernel, stride, padding, dilation and ceil_mode."""


@primitive
def max_pool(
    x: Any,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool | str = False,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Take the largest value in each window of `x` (N, C, *spatial): floats or `Quantized`.

    NaN wins, then the first of equal values, and padding never does. The stride is the kernel's
    size unless given. `return_indices=True` also returns each winner's int64 position in its
    plane, and `"window"` the number of its tap, which usually takes one byte.
    """
    options = ((kernel, stride, padding, dilation, ceil_mode), return_indices)
    return Request(MAX_POOL, _max_pool, {"x": x}, options, out, isa, schedule)


@primitive
def max_pool_backward(
    dy: Any,
    indices: Any,
    input_shape: Sequence[int],
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return the gradient of `max_pool`'s input, from that of its result and its indices.

    The indices may have either form. One that names no real tap of its window passes no gradient.
    """
    arrays = {"dy": dy, "indices": indices}
    options = (input_shape, (kernel, stride, padding, dilation, ceil_mode))
    return Request(MAX_POOL_BACKWARD, _max_pool_backward, arrays, options, out, isa, schedule)


@primitive
def avg_pool(
    x: Any,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    divisor: str = "include_padding",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Average each window of `x` (N, C, *spatial): float32, bfloat16 or `Quantized`.

    The divisor counts the real taps ("exclude_padding"), those and the padding
    ("include_padding"), or every tap, even one that `ceil_mode` puts past the padding ("window").
    """
    options = ((kernel, stride, padding, dilation, ceil_mode), divisor)
    return Request(AVG_POOL, _avg_pool, {"x": x}, options, out, isa, schedule)


@primitive
def avg_pool_backward(
    dy: Any,
    input_shape: Sequence[int],
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    divisor: str = "include_padding",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return the gradient of `avg_pool`'s input, from that of its result."""
    options = (input_shape, (kernel, stride, padding, dilation, ceil_mode), divisor)
    return Request(AVG_POOL_BACKWARD, _avg_pool_backward, {"dy": dy}, options, out, isa, schedule)


def _max_pool(arrays: Mapping[str, Array], geometry: Geometry, indices: bool | str) -> MaxPool:
    if not (isinstance(indices, str) and indices == "window"):
        indices = "plane" if flag("return_indices", indices, 'True, False or "window"') else ""
    return MaxPool(**_forward(arrays["x"], geometry), indices=indices)


def _max_pool_backward(
    arrays: Mapping[str, Array], input_shape: Any, geometry: Geometry
) -> MaxPoolBackward:
    fields = _backward(arrays, input_shape, geometry)
    dtype = dtype_of("indices", arrays["indices"], ("int64", tap_type(fields["window"])))
    return MaxPoolBackward(**fields, indices="plane" if dtype == "int64" else "window")


def _avg_pool(arrays: Mapping[str, Array], geometry: Geometry, divisor: str) -> AvgPool:
    return AvgPool(**_forward(arrays["x"], geometry), divisor=divisor)


def _avg_pool_backward(
    arrays: Mapping[str, Array], input_shape: Any, geometry: Geometry, divisor: str
) -> AvgPoolBackward:
    return AvgPoolBackward(**_backward(arrays, input_shape, geometry), divisor=divisor)


def _forward(x: Array, geometry: Geometry) -> dict[str, Any]:
    activations.check_rank("x", x.shape)
    return _fields(x.shape, geometry, layout_of(x), data_type("x", x, FLOATS))


def _backward(arrays: Mapping[str, Array], input_shape: Any, geometry: Geometry) -> dict[str, Any]:
    shape = checked_shape("input_shape", input_shape)
    activations.check_rank("input_shape", shape)
    return _fields(shape, geometry, gradient_layout(arrays), dtype_of("dy", arrays["dy"], FLOATS))


def _fields(shape: tuple[int, ...], geometry: Geometry, layout: str, dtype: str) -> dict[str, Any]:
    batch, channels, *sizes = shape
    window = _window(sizes, geometry)
    return dict(batch=batch, channels=channels, window=window, layout=layout, dtype=dtype)  # noqa: C408


def _window(sizes: Sequence[int], geometry: Geometry) -> Window:
    kernel, stride, padding, dilation, ceil_mode = geometry
    stride = kernel if stride is None else stride
    window = windows.from_arguments(sizes, kernel, stride, padding, dilation)
    return tuple(replace(axis, ceil=flag("ceil_mode", ceil_mode)) for axis in window)
