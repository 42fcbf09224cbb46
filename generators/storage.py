"""Layouts as views: logical coordinates for an algorithm, over the buffers of any storage."""

import math
from collections.abc import Collection, Mapping

import halide as hl

from hlprims.algorithms.base import Size, ceil_div, remainder
from hlprims.algorithms.forms.dtypes import halide_type
from hlprims.problems.tensor import Tensor
from hlprims.schedules.knobs import CACHE_LINE
from hlprims.schedules.loops import Output


def parameter(tensor: Tensor) -> hl.ImageParam:
    buffer = hl.ImageParam(halide_type(tensor), len(tensor.digits), f"{tensor.name}_buffer")
    if tensor.packed:
        buffer.set_host_alignment(CACHE_LINE)
    return buffer


def dynamic_sizes(
    tensor: Tensor, buffer: hl.OutputImageParam, dynamic: Collection[str]
) -> dict[str, hl.Expr]:
    """Return the run-time sizes that can be read from this buffer, by label."""
    return {
        tensor.label(digit.axis): buffer.dim(i).extent()
        for i, digit in enumerate(reversed(tensor.digits))
        if tensor.label(digit.axis) in dynamic and digit.step == 1 and not digit.size
    }


def constrain(buffer: hl.OutputImageParam, tensor: Tensor, sizes: Mapping[str, hl.Expr]) -> None:
    """Make extents and strides constants where they can be, so that addresses fold."""
    stride: Size = 1
    for i, digit in enumerate(reversed(tensor.digits)):
        size = sizes.get(tensor.label(digit.axis), tensor.shape[digit.axis])
        extent = digit.size or ceil_div(size, digit.step)
        if digit.gap:
            stride = stride + digit.gap
        buffer.dim(i).set_bounds(0, extent)
        if digit.is_free or (digit.pitch and not isinstance(stride, int)):
            # Around a run-time size any pitch will do. Halide takes a first stride to be 1.
            stride = buffer.dim(i).set_stride(hl.Expr()).stride()
        else:
            stride = max(stride, digit.pitch) if digit.pitch else stride
            buffer.dim(i).set_stride(stride)
        stride = stride * extent


def view(
    tensor: Tensor,
    buffer: hl.ImageParam,
    clamped: Collection[int],
    sizes: Mapping[str, hl.Expr],
    lanes: int,
) -> hl.Func:
    """Return the tensor in logical coordinates. `clamped` axes may be read past their end."""
    axes = [hl.Var(f"axis{i}") for i in range(len(tensor.shape))]
    index, has_packs = [], tensor.packed and tensor.numpy_dtype.itemsize < 4
    for digit in reversed(tensor.digits):
        coordinate = axes[digit.axis] // digit.step
        if digit.axis in clamped and not digit.size:
            size = sizes.get(tensor.label(digit.axis), tensor.shape[digit.axis])
            coordinate = hl.clamp(hl.likely(coordinate), 0, (size - 1) // digit.step)
        if digit.size:
            is_vector = has_packs and digit.step == 1
            coordinate = remainder(coordinate, digit.size, lanes if is_vector else 1)
        index.append(coordinate)
    func = hl.Func(f"{tensor.name}_view")
    func[tuple(reversed(axes))] = buffer[tuple(index)]
    return func


def output(tensor: Tensor) -> hl.Func:
    """Declare an output. Its buffer has sizes even before `store` defines it."""
    return hl.Func(halide_type(tensor), len(tensor.digits), f"{tensor.name}_buffer")


def store(tensor: Tensor, result: hl.Func, func: hl.Func) -> Output:
    """Define `func` as the result in the tensor's layout, with zeros in any spare lanes."""
    axes = result.args()[::-1]
    coordinates: list[hl.Expr] = [hl.i32(0)] * len(axes)
    digits: dict[str, list[hl.Var]] = {axis.name(): [] for axis in axes}
    loops = []
    for digit in reversed(tensor.digits):
        name = axes[digit.axis].name()
        loop = hl.Var(f"{name}_{len(digits[name])}") if digits[name] else axes[digit.axis]
        digits[name].append(loop)
        loops.append(loop)
        coordinates[digit.axis] += loop * digit.step

    value = result[tuple(reversed(coordinates))]
    for axis in overhanging_axes(tensor):
        zero = hl.cast(halide_type(tensor), 0)
        value = hl.select(coordinates[axis] < tensor.shape[axis], hl.likely(value), zero)
    func[tuple(loops)] = value
    return Output(func, tensor, digits)


def overhanging_axes(tensor: Tensor) -> list[int]:
    """Return the axes whose storage runs past their logical end."""
    return [axis for axis, size in enumerate(tensor.shape) if _stored(tensor, axis) > size]


def _stored(tensor: Tensor, axis: int) -> int:
    return math.prod(
        n for d, n in zip(tensor.digits, tensor.extents, strict=True) if d.axis == axis
    )
