"""The matrix product, for plain and blocked storage alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import post
from hlprims.algorithms.base import Inputs, Size, Stages
from hlprims.problems.gemm import Gemm
from hlprims.problems.tensor import Tensor

i, j = hl.vars("i j")
"""A row of the result, and a column."""
half, line, step, strip = hl.vars("half line step strip")

_TYPES = {"float32": hl.Float(32), "float64": hl.Float(64), "int32": hl.Int(32)}


@dataclass(frozen=True)
class GemmStages(Stages):
    strips: dict[str, hl.Func]
    """The rows of "a" and the columns of "b", a few side by side, for a schedule that copies them.
    Indexed `[half, line, step, strip, *batch]`, where k is `step * pair + half`."""
    sums: hl.Func
    """Indexed `[j, i, *batch]`."""
    terms: hl.RDom
    """The half of a pair, and the step along K."""
    batch: tuple[hl.Var, ...]
    sizes: dict[str, Size]
    """By the names of the coordinates, and "step"."""


def gemm(
    problem: Gemm, inputs: Inputs, widths: tuple[int, int], ragged: str, padded_b: bool
) -> GemmStages:
    """Sum the products of a's rows and b's columns, which come in strips of these `widths`.

    The sums are defined past the result's edges, so that a tile may hang over them. Past the end
    of the `ragged` coordinate they have no terms. A `padded_b` has whole strips, filled with zeros.
    """
    sums, result = hl.funcs("sums result")
    y, pair, dtype = problem.y, problem.pair, _TYPES[problem.y.dtype]
    batch = tuple(hl.Var(f"batch{axis}") for axis in range(len(y.shape) - 2))
    where = (j, i, *batch)
    sizes = {v.name(): _size(y, -1 - axis, inputs) for axis, v in enumerate(where)}
    sizes["step"] = (_size(problem.a, -1, inputs) + pair - 1) // pair
    a = _strips(problem.a, -2, widths[0], pair, batch, inputs, padded=False)
    b = _strips(problem.b, -1, widths[1], pair, batch, inputs, padded=padded_b)

    k = hl.RDom([(0, pair), (0, sizes["step"])], "k")
    if ragged:
        k.where(hl.likely(hl.Var(ragged) < sizes[ragged]))
    row = a[(k.x, i % widths[0], k.y, i // widths[0], *_broadcast(problem.a, batch, inputs))]
    column = b[(k.x, j % widths[1], k.y, j // widths[1], *_broadcast(problem.b, batch, inputs))]
    sums[where] = hl.cast(dtype, 0)
    sums[where] += hl.cast(dtype, row) * hl.cast(dtype, column)

    value = _times(problem.alpha, sums[where], dtype)
    if problem.c and problem.beta:
        value += _times(problem.beta, inputs["c"][_broadcast(problem.c, where, inputs)], dtype)
    result[where] = post.apply(problem.post, hl.cast(dtype, value), where, inputs)
    return GemmStages((result,), {"a": a, "b": b}, sums, k, batch, sizes)


def _strips(
    matrix: Tensor,
    axis: int,
    width: int,
    pair: int,
    batch: Sequence[hl.Var],
    inputs: Inputs,
    padded: bool,
) -> hl.Func:
    """Cut a matrix into strips along `axis`. The last line repeats, and an odd K gains a zero."""
    lines, depth = _size(matrix, axis, inputs), _size(matrix, -3 - axis, inputs)
    k = step * pair + half
    odd = not padded and pair > 1 and not (isinstance(depth, int) and depth % pair == 0)
    along = hl.unsafe_promise_clamped(hl.min(hl.likely(k), depth - 1), 0, depth - 1) if odd else k
    last = (lines - 1) // width

    def at(across: hl.Expr) -> hl.Expr:
        return inputs[matrix.name][(*((across, along) if axis == -1 else (along, across)), *batch)]

    if padded or (isinstance(lines, int) and lines % width == 0):
        cell = at(hl.min(strip, last) * width + line)
    elif isinstance(lines, int):
        # Spelled out, the last strip has constant addresses, and most of it is whole vectors.
        cell = at(hl.min(last * width + line, lines - 1))
        if last:
            whole = at(hl.min(strip, last - 1) * width + line)
            cell = hl.select(strip < last, hl.likely(whole), cell)
    else:
        cell = at(hl.min(hl.likely(strip * width + line), lines - 1))

    strips = hl.Func(f"{matrix.name}_strips")
    strips[(half, line, step, strip, *batch)] = (
        hl.select(k < depth, hl.likely(cell), hl.i16(0)) if odd else cell
    )
    return strips


def _size(tensor: Tensor, axis: int, inputs: Inputs) -> Size:
    return inputs.size(tensor.label(axis % len(tensor.shape)), tensor.shape[axis])


def _broadcast(tensor: Tensor, where: Sequence[hl.Var], inputs: Inputs) -> tuple[hl.Expr, ...]:
    """Index the tensor's leading axes, last first. One of length 1 serves every coordinate."""
    index = []
    for axis, coordinate in enumerate(reversed(where)):
        size = _size(tensor, axis, inputs)
        if isinstance(size, int):
            index.append(coordinate if size > 1 else 0)
        else:
            either = tensor.label(axis).endswith("_mb")
            index.append(hl.min(coordinate, size - 1) if either else coordinate)
    return tuple(reversed(index))


def _times(factor: float, value: hl.Expr, dtype: hl.Type) -> hl.Expr:
    if dtype.is_float():
        return hl.cast(dtype, value) * hl.cast(dtype, hl.f64(float(factor)))
    # Only unsigned arithmetic is defined to wrap.
    return hl.u32(value) * hl.u32(hl.i32(int(factor)))
