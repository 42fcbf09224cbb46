"""How arrays lie in memory: reading their layout, and making or copying them to suit a tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import Array, Blocked, Quantized, dtype_name, same_elements, storage_of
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
    steps = [abs(s) for s, n in zip(array.strides[2:], array.shape[2:], strict=True) if n > 1 and s]
    if array.ndim < 3 or not steps or not array.strides[1]:
        return "plain"
    # With one channel the two are the same bytes, and the idle stride shows which was meant.
    return "channels_last" if abs(array.strides[1]) <= min(steps) else "plain"


def matrix_layout_of(array: Array) -> Layout:
    """Return the layout of a stack of matrices: its axes in any order, with any gaps between them.

    Rows or columns must be dense. Any other array is "plain", and will be copied.
    """
    if isinstance(array, Quantized):
        return matrix_layout_of(array.data)
    if isinstance(array, Blocked) or array.flags.c_contiguous:
        return "plain"
    long = sorted((a for a, n in enumerate(array.shape) if n > 1), key=lambda a: array.strides[a])
    if long[0] < array.ndim - 2 or array.strides[long[0]] != array.itemsize:
        return "plain"
    digits, span = [], 1
    for axis in long:
        stride, misaligned = divmod(array.strides[axis], array.itemsize)
        if misaligned or stride < span or stride * array.shape[axis] > MAX_EXTENT:
            return "plain"
        digits.append(Digit(axis, gap=stride - span))
        span = stride * array.shape[axis]
    return (*(Digit(axis) for axis in range(array.ndim) if axis not in long), *digits[::-1])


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
    if not array.size or conforms(array, Tensor("", array.shape, named, dtype_name(array.dtype))):
        return named
    order = [axis for axis, size in enumerate(array.shape) if size > 1]
    order.sort(key=lambda axis: -abs(array.strides[axis] or MAX_EXTENT))
    digits: dict[int, Digit] = {}
    span = reach = 1
    for axis in reversed(order):
        stride, misaligned = divmod(array.strides[axis], array.itemsize)
        if (
            misaligned
            or stride < (reach if any_step else span)
            or (stride > span == 1 and not any_step)
            or stride * array.shape[axis] > MAX_EXTENT
        ):
            digits = {}
            break
        digits[axis] = Digit(axis, gap=min(stride - span, 0), pitch=stride * (stride != span))
        span, reach = stride * array.shape[axis], reach + stride * (array.shape[axis] - 1)
    # An axis of one element may grow later, and then most likely lies after the one before it.
    for axis in (axis for axis, size in enumerate(array.shape) if size == 1):
        order.insert(min(order.index(axis - 1) + 1, len(order) - 1) if axis else 0, axis)
    if any(digit.pitch for digit in digits.values()):
        return tuple(digits.get(axis, Digit(axis)) for axis in order)
    return ordered(order)


@functools.lru_cache(maxsize=1024)
def geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape and byte strides of the NumPy array that holds a tensor."""
    strides = tuple(stride * tensor.numpy_dtype.itemsize for stride in tensor.strides)
    if len(tensor.digits) > len(tensor.shape):
        return tensor.extents, strides
    order = [digit.axis for digit in tensor.digits]
    return tensor.shape, tuple(strides[order.index(axis)] for axis in range(len(order)))


def allocator(tensor: Tensor) -> Callable[[], Array]:
    """Return a function that makes the tensor's array, uninitialised and on a cache line."""
    shape, strides = geometry(tensor)
    nbytes, dtype, blocked = tensor.nbytes, tensor.numpy_dtype, tensor.layout in CHANNEL_BLOCKS

    def allocate() -> Array:
        raw = np.empty(nbytes + CACHE_LINE, np.uint8)
        array: NDArray[Any] = np.ndarray(
            shape, dtype, raw, -_native.address(raw) % CACHE_LINE, strides
        )
        return Blocked(array, tensor.shape[1]) if blocked else array

    return allocate


def conforms(array: Array, tensor: Tensor) -> bool:
    """Whether a kernel can use an array of the right logical shape just as it is."""
    data, (shape, strides) = storage_of(array), geometry(tensor)
    return (
        isinstance(array, Blocked) == (tensor.layout in CHANNEL_BLOCKS)
        and (data.shape, data.dtype) == (shape, tensor.numpy_dtype)
        and data.flags.aligned
        and all(a == b or n < 2 for a, b, n in zip(data.strides, strides, shape, strict=True))
    )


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
