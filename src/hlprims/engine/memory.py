"""How arrays lie in memory: reading their layout, and making or copying them to suit a tensor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import Array, Blocked, Quantized, dtype_name, same_elements, storage_of
from hlprims.engine.views import View
from hlprims.problems import dims
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.tensor import CHANNEL_BLOCKS, Digit, Layout, Tensor, ordered
from hlprims.runtime import _native

CACHE_LINE = 64


def layout_of(array: Array) -> str:
    """Return the layout of a batch of feature maps, or the nearest one if it has gaps."""
    if isinstance(array, Quantized):
        return layout_of(array.data)
    if isinstance(array, Blocked):
        return array.layout
    strides = [abs(dims.generic(stride)) for stride in array.strides]
    steps = [s for s, n in zip(strides[2:], array.shape[2:], strict=True) if n not in (0, 1) and s]
    if array.ndim < 3 or not steps or not strides[1]:
        return "plain"
    # With one channel the two are the same bytes, and the idle stride shows which was meant.
    return "channels_last" if strides[1] <= min(steps) else "plain"


def matrix_layout_of(array: Array) -> Layout:
    """Return the layout of a stack of matrices: its axes in any order, with any gaps between them.

    Rows or columns must be dense. Any other array is "plain", and will be copied.
    """
    if isinstance(array, Quantized):
        return matrix_layout_of(array.data)
    if isinstance(array, Blocked) or 0 in array.shape or _lies_as(array, "plain"):
        return "plain"
    order = _long_axes(array)
    if order[-1] < array.ndim - 2 or not (digits := _digits(array, order, may_pitch=False)):
        return "plain"
    return (
        *(Digit(axis) for axis in range(array.ndim) if axis not in order),
        *map(digits.__getitem__, order),
    )


def strided_layout_of(array: Array, any_step: bool = False) -> Layout:
    """Return the layout of any array: its axes in any order, and the stride of each after a gap.

    One that runs backwards, repeats itself or has no dense axis gets a dense one, and is copied.
    With `any_step` it needs no dense axis, and a last step may overhang, as every other of 7 does.
    """
    if isinstance(array, Quantized):
        return strided_layout_of(array.data, any_step)
    if isinstance(array, Blocked):
        return array.layout
    named = layout_of(array) if array.ndim <= 5 else "plain"
    if 0 in array.shape or _lies_as(array, named):
        return named
    order = _long_axes(array)
    digits = _digits(array, order, any_step)
    # An axis of one element may grow later, and then most likely lies after the one before it.
    for axis in (axis for axis, size in enumerate(array.shape) if size == 1):
        order.insert(min(order.index(axis - 1) + 1, len(order) - 1) if axis else 0, axis)
    if any(digit.has_gap for digit in digits.values()):
        return tuple(digits.get(axis, Digit(axis)) for axis in order)
    return ordered(order)


def _lies_as(array: NDArray[Any], layout: str) -> bool:
    return _has_geometry(array, Tensor("", array.shape, layout, dtype_name(array.dtype)))


def _long_axes(array: NDArray[Any]) -> list[int]:
    """Return those of more than one element, from the slowest in memory to the fastest."""
    axes = (axis for axis, size in enumerate(array.shape) if size != 1)
    return sorted(axes, key=lambda axis: -abs(dims.generic(array.strides[axis]) or MAX_EXTENT))


def _digits(
    array: NDArray[Any], order: Sequence[int], any_step: bool = False, may_pitch: bool = True
) -> dict[int, Digit]:
    """Return those of the axes, or none if a kernel cannot take the array as it lies."""
    digits, span = {}, 1
    for axis in reversed(order):
        stride, misaligned = divmod(array.strides[axis], array.itemsize)
        gap, is_stepped = stride - span, span == 1 != stride and not any_step
        # Every other element of an odd row reaches past its stride, but overlaps nothing.
        overlaps = not isinstance(array, View) and stride < span
        span = stride * array.shape[axis]
        if misaligned or overlaps or is_stepped or dims.generic(span) > MAX_EXTENT:
            return {}
        if may_pitch and dims.are_fixed([stride, gap]) and gap > 0:
            digits[axis] = Digit(axis, pitch=stride)
        else:
            digits[axis] = Digit(axis, gap=gap, is_free=not dims.are_fixed([gap]))
    return digits


def allocator(
    tensor: Tensor, geometry: Sequence[Sequence[int]] | None = None
) -> Callable[[], Array]:
    """Return a function that makes the tensor's array, uninitialised and on a cache line.

    A tensor whose sizes are expressions needs their values, as a `geometry`.
    """
    shape, strides = geometry or tensor.geometry
    dtype, blocked = tensor.numpy_dtype, tensor.layout in CHANNEL_BLOCKS
    nbytes = max(map(operator.mul, shape, strides), default=dtype.itemsize)

    def allocate() -> Array:
        raw = np.empty(nbytes + CACHE_LINE, np.uint8)
        array: NDArray[Any] = np.ndarray(
            shape, dtype, raw, -_native.address(raw) % CACHE_LINE, strides
        )
        return Blocked(array, tensor.shape[1]) if blocked else array

    return allocate


def span_of(data: NDArray[Any]) -> int:
    """Return the bytes from an array's first element to the end of its last."""
    first, end = np.lib.array_utils.byte_bounds(data)
    return end - first


def conforms(array: Array, tensor: Tensor) -> bool:
    """Whether a kernel can use an array of the right logical shape just as it is."""
    data = storage_of(array)
    return (
        isinstance(array, Blocked) == (tensor.layout in CHANNEL_BLOCKS)
        and data.dtype == tensor.numpy_dtype
        and (isinstance(data, View) or data.flags.aligned)
        and _has_geometry(data, tensor)
    )


def _has_geometry(data: NDArray[Any], tensor: Tensor) -> bool:
    shape, strides = tensor.geometry
    axes = zip(data.strides, strides, shape, strict=False)
    return data.shape == shape and all(a == b or n in (0, 1) for a, b, n in axes)


def conformed(array: Array, tensor: Tensor) -> Array:
    """Return the array, or else a clean copy of it in the tensor's layout."""
    return array if conforms(array, tensor) else copied(array, tensor)


def conformed_apart(array: Array, tensor: Tensor, others: Sequence[Array]) -> Array:
    """Like `conformed`, but also copy an output whose gaps hold another array's elements.

    The runtime compares only where arrays start and end, and would take that for an overlap.
    """
    woven = tensor.has_gaps and any(
        np.may_share_memory(storage_of(array), storage_of(other))
        and not same_elements(array, other)
        for other in others
    )
    return copied(array, tensor) if woven else conformed(array, tensor)


def copied(array: Array, tensor: Tensor) -> Array:
    copy = allocator(tensor)()
    assign(copy, array)
    return copy


def assign(target: Array, source: Array) -> None:
    values = np.asarray(source)
    if not isinstance(target, Blocked):
        storage_of(target)[...] = values
        return
    target.data[:, -1:] = 0
    for channels, lanes in target._lanes():
        lanes[...] = values[:, channels]
