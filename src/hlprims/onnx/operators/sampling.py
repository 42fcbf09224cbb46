"""Operators that read maps between their elements."""

import functools
import math

import numpy as np

from hlprims.graph import ops, tracing
from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.memory import Reshape
from hlprims.graph.ops import binary
from hlprims.graph.ops.arithmetic import along
from hlprims.onnx.operators.layers import Ints
from hlprims.onnx.operators.table import Known, ints, operator
from hlprims.ops.grid_sample.functions import grid_sample
from hlprims.problems import dims, guards


def _sampled(x: Value, *others: Value, **options: str) -> Value:
    is_wide = x.dtype == "float64" or ("int" in x.dtype and np.dtype(x.dtype).itemsize > 2)
    given = (ops.cast(each, "float64" if is_wide else "float32") for each in (x, *others))
    return ops.cast(tracing.call(grid_sample, *given, **options)[0], x.dtype)


@operator("GridSample")
def _grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    batch, channels, *size = x.shape
    points = grid.shape[1:-1]
    if grid.ndim != x.ndim or not guards.agree(grid.shape, (batch, *points, len(size))):
        raise ValueError(f"a grid of shape {grid.shape} does not suit maps of shape {x.shape}")
    # Deformable attention moves its heads into the batch. As groups, they can stay where they lie.
    source = x.node.inputs[0].shape if x.node and isinstance(x.op, Reshape) else ()
    heads = math.prod(source[1:]) // math.prod(x.shape[1:]) if source and 0 not in x.shape else 1
    is_split = dims.are_fixed([heads]) and heads > 1 and source[0] * heads == batch
    groups = (source[0], heads) if is_split else (batch, 1)
    y = _sampled(
        ops.reshape(x, (*groups, channels, *size)),
        ops.reshape(grid, (*groups, math.prod(points), len(size))),
        mode=mode.removeprefix("bi"),
        padding=padding_mode,
        coordinates="corners" if align_corners else "edges",
    )
    return ops.reshape(y, (batch, channels, *points))


@operator("AffineGrid")
def _affine_grid(theta: Value, size: Known, *, align_corners: int = 0) -> Value:
    batch, _, *sides = ints(size)
    rank, dtype = len(sides), "float64" if theta.dtype == "float64" else "float32"
    if not guards.agree(theta.shape, (batch, rank, rank + 1)):
        raise ValueError(f"theta of shape {theta.shape} does not suit the size {ints(size)}")
    *columns, grid = (
        ops.reshape(column, (batch, *[1] * rank, rank))
        for column in ops.split(ops.cast(theta, dtype), 2, [1] * (rank + 1))
    )
    for axis, (side, column) in enumerate(zip(sides, columns[::-1], strict=True)):
        halves = ops.cast(ops.arange(side, 0 if align_corners else 1, 2), dtype)
        length = dims.maximum(side - 1, 1) if align_corners else side
        line = binary("sub", binary("div", halves, length), 1)
        grid = binary("add", grid, binary("mul", along(line, axis + 1, rank + 2), column))
    return ops.cast(grid, theta.dtype)


@operator("DeformConv")
def _deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The samples of each window lie side by side in a row, for a convolution to stride over."""
    (batch, channels, *size), kernel = x.shape, tuple(map(int, w.shape[2:]))
    rank, taps, pads = len(size), math.prod(kernel), pads or [0] * 2 * len(size)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    axes = zip(size, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    sides = [(n + a + b - (k - 1) * d - 1) // stride + 1 for n, k, stride, d, a, b in axes]

    def by_taps(name: str, value: Value, numbers: int) -> Value:
        if not guards.agree(value.shape, shape := (batch, offset_group * taps * numbers, *sides)):
            raise ValueError(f"its {name} has shape {value.shape}, and not {shape}")
        grouped = ops.reshape(value, (batch, offset_group, taps * numbers, *sides))
        return ops.transpose(ops.cast(grouped, "float32"), (0, 1, *range(3, rank + 3), 2))

    places = [constant((np.argwhere(np.ones(kernel)) * dilations - pads[:rank]).ravel(), "float32")]
    for axis, steps in enumerate(np.tile(np.diag(strides), taps)):
        line = along(ops.cast(ops.arange(sides[axis]), "float32"), axis, rank + 1)
        places.append(binary("mul", line, constant(steps, "float32")))
    add, points = functools.partial(binary, "add"), (batch, offset_group, math.prod(sides) * taps)
    grid = add(by_taps("offset", offset, rank), functools.reduce(add, places))
    samples = _sampled(
        ops.reshape(x, (batch, offset_group, channels // offset_group, *size)),
        ops.reshape(grid, (*points, rank)),
        *([ops.reshape(by_taps("mask", mask, 1), points)] if mask else []),
        coordinates="indices",
    )
    rows = ops.reshape(samples, (batch, channels, *sides[:-1], sides[-1] * taps))
    window = (*[1] * (rank - 1), taps)
    filters = ops.reshape(w, (*w.shape[:2], *window))
    return ops.convolve(rows, filters, bias, groups=group, stride=window, padding=0)
