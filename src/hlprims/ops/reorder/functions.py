"""Changes of layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hlprims.engine.arrays import Array, Quantized, as_array
from hlprims.engine.memory import layout_of, strided_layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import data_type
from hlprims.ops.elementwise.entry import ELEMENTWISE
from hlprims.ops.reorder.entry import DTYPES, REORDER, between
from hlprims.problems import activations, types
from hlprims.problems.elementwise import Elementwise
from hlprims.problems.reorder import Copy
from hlprims.problems.tensor import Quantization, Tensor


@primitive
def reorder(
    x: Any, layout: str, *, out: Any = None, isa: str | None = None, schedule: Schedule = None
) -> Request:
    """Copy `x` (N, C, *spatial) into "plain", "channels_last", "blocked8" or "blocked16".

    The logical shape stays the same. A blocked result is an `hp.Blocked`, and a `Quantized` keeps
    its scale and zero point. To become "plain", `x` may have any rank, as a transposed view has.
    """
    array = as_array("x", x)
    is_map = 3 <= array.ndim <= 5 and isinstance(strided_layout_of(array), str)
    if is_map or layout not in ("plain", "channels_last"):
        return Request(REORDER, _describe, {"x": x}, (layout,), out, isa, schedule)
    return Request(ELEMENTWISE, _describe_view, {"x": x}, (layout,), out, isa, schedule)


@primitive
def copy(x: Any, shape: tuple[int, ...], *, out: Any = None) -> Request:
    """Copy an array of any type and any forward strides, and repeat it to fill `shape`."""
    return Request(ELEMENTWISE, _describe_copy, {"x": x}, (shape,), out, None, None)


def _describe_copy(arrays: Mapping[str, Array], shape: tuple[int, ...]) -> Elementwise:
    x, out = arrays["x"], arrays.get("out")
    source = Tensor("x", x.shape, strided_layout_of(x, any_step=True), x.dtype.name)
    layout = "plain" if out is None else strided_layout_of(out, any_step=True)
    return Elementwise(source, Tensor("y", shape, layout, source.dtype)).labelled()


def _describe(arrays: Mapping[str, Array], layout: str) -> Copy:
    x = arrays["x"]
    copy = between(x.shape, layout_of(x), layout, data_type("x", x, DTYPES))
    return replace(copy, source=replace(copy.source, quantization=_unused_scales(x)))


def _describe_view(arrays: Mapping[str, Array], layout: str) -> Elementwise:
    x = arrays["x"]
    if layout != "plain":
        activations.check_rank("x", x.shape)
    source = Tensor("x", x.shape, strided_layout_of(x), data_type("x", x, DTYPES))
    source = replace(source, quantization=_unused_scales(x))
    return Elementwise(
        source, types.kept(replace(source, name="y", layout=layout), source)
    ).labelled()


def _unused_scales(x: Array) -> Quantization | None:
    return Quantization(axis=x.axis) if isinstance(x, Quantized) else None
