"""A matrix as packed panels: a few of its rows or columns side by side, all along K."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import halide as hl

from hlprims.algorithms.base import Inputs, Size, ceil_div, func, remainder
from hlprims.algorithms.forms import dtypes, row_scales
from hlprims.algorithms.forms.row_scales import ScaledRows
from hlprims.problems import types
from hlprims.problems.gemm import Gemm
from hlprims.problems.tensor import Tensor, round_up
from hlprims.problems.types import Factors

half, line, step, micropanel = hl.vars("half line step micropanel")
"""A place within a dot product's pack, a row or column in its panel, a step along K, the panel.
That has BLIS's name, since the knobs use LIBXSMM's "panel" for a group of blocks."""


@dataclass(frozen=True)
class Panels:
    """Reads a's rows or b's columns. Those past the end repeat the last, so a tile may overhang."""

    func: hl.Func
    """Indexed `[half, line, step, micropanel, *batch]`, where k is `step * pack + half`."""
    width: int
    stack: Sequence[hl.Expr]
    """The matrix's place in its own stack, which may broadcast."""
    limit: Size | None
    """If given, the lines from here on have no terms at all."""
    lines: Size
    is_packed: bool
    lanes: int
    words: hl.Func
    """The same with each pack as one number, for a schedule that transposes them."""

    def read(self, number: hl.Var, terms: hl.RDom) -> hl.Expr:
        if self.limit is not None:
            terms.where(hl.likely(number < self.limit))
        within = remainder(number, self.width, self.lanes)
        return self.func[terms.x, within, terms.y, number // self.width, *self.stack]


@dataclass(frozen=True)
class Paneled(Inputs):
    a: Panels
    b: Panels
    steps: Size
    rows: Mapping[str, ScaledRows]
    """The operands that are rounded to integers on the way, by name."""

    def rescaled(self, total: hl.Expr, problem: Gemm, i: hl.Var, j: hl.Var) -> hl.Expr:
        """Return the number that a sum of rounded floats stands for."""
        if "b" in self.rows:
            column = self.rows["b"].stored_scale(j, *self.b.stack)
        else:
            pack, has_total = self.factors.pack, types.has_offsets(problem.a, self.factors)
            end = round_up(problem.k, pack) + pack * has_total
            column = row_scales.packed_scale(lambda k: self["b"][j, k, *self.b.stack], end, pack)
        return row_scales.rescaled(total, column, self.rows["a"].stored_scale(i, *self.a.stack))


def paneled(
    inputs: Inputs,
    problem: Gemm,
    factors: Factors,
    widths: Sequence[int],
    ragged: str = "",
    packed: str = "",
    lanes: int = 1,
    by_words: str = "",
    together: int = 1,
) -> Paneled:
    """Cut "a" and "b" into panels of these widths.

    The last panel of a `ragged` operand skips the lines that it lacks. A `packed` one is already
    stored as whole panels, filled up with zeros. Packs are read `lanes` at a time, and those of
    the operand `by_words` are moved whole. Zeros fill K up to a multiple of `together` steps.
    """
    inputs, batch, found = dtypes.as_factors(inputs, problem, factors), batch_axes(problem), []
    rounded = [name for name in "ab" if problem.rounded_to and name != packed]
    rows = {name: _scaled_rows(name, problem, inputs) for name in rounded}
    for name, each in rows.items():
        place = (step, line) if name == "a" else (line, step)
        view = func(f"{name}_factor", (*place, *batch), each.integers[step, line, *batch])
        inputs = replace(inputs, views={**inputs.views, name: view})
    for matrix, axis, width in zip((problem.a, problem.b), (-2, -1), widths, strict=True):
        is_packed, lines = matrix.name == packed, inputs.extent(matrix, axis)
        element = _element(inputs, matrix, axis, width, factors.pack, together, batch, is_packed)
        axes = (line, step, micropanel, *batch)
        panels = words = func(f"{matrix.name}_panels", (half, *axes), element)
        if matrix.name == by_words and factors.pack > 1:
            terms, dtype = [panels[k, *axes] for k in range(factors.pack)], panels.type()
            words = func("words", (half, *axes), hl.concat_bits(terms))
            term = hl.extract_bits(dtype, words[0, *axes], half * dtype.bits())
            panels = func("terms", (half, *axes), term)
        limit = inputs.extent(problem.y, axis) if matrix.name == ragged else None
        stack = inputs.broadcast(matrix, batch)
        found.append(Panels(panels, width, stack, limit, lines, is_packed, lanes, words))
    steps = ceil_div(inputs.extent(problem.a, -1), factors.pack * together) * together
    return Paneled(**vars(inputs), a=found[0], b=found[1], steps=steps, rows=rows)


def _scaled_rows(name: str, problem: Gemm, inputs: Inputs) -> ScaledRows:
    """Those of b are its columns."""
    batch = batch_axes(problem)

    def element(term: hl.Expr) -> hl.Expr:
        return inputs[name][*((term, line) if name == "a" else (line, term)), *batch]

    dtype = inputs.factors.data if name == "a" else inputs.factors.dtype
    count = inputs.extent(problem.a, -1)
    return row_scales.scaled_rows(name, element, (line, *batch), count, dtype)


def batch_axes(problem: Gemm) -> tuple[hl.Var, ...]:
    return tuple(hl.Var(f"batch{axis}") for axis in range(len(problem.y.shape) - 2))


def _element(
    inputs: Inputs,
    matrix: Tensor,
    axis: int,
    width: int,
    pack: int,
    together: int,
    batch: Sequence[hl.Var],
    is_packed: bool,
) -> hl.Expr:
    lines, depth = inputs.extent(matrix, axis), inputs.extent(matrix, -3 - axis)
    k, last = step * pack + half, (lines - 1) // width
    # Where K may end within such a unit, the rest of it is zeros.
    unit = pack * together
    is_short = not is_packed and unit > 1 and not (isinstance(depth, int) and depth % unit == 0)
    within = hl.unsafe_promise_clamped(hl.min(hl.likely(k), depth - 1), 0, depth - 1)
    along = within if is_short else k

    def at(across: hl.Expr) -> hl.Expr:
        return inputs[matrix.name][*((across, along) if axis == -1 else (along, across)), *batch]

    if is_packed or (isinstance(lines, int) and lines % width == 0):
        value = at(hl.min(micropanel, last) * width + line)
    elif isinstance(lines, int):
        # Spelled out, the last panel has constant addresses, and most of it is whole vectors.
        value = at(hl.min(last * width + line, lines - 1))
        if last:
            whole = at(hl.min(micropanel, last - 1) * width + line)
            value = hl.select(micropanel < last, hl.likely(whole), value)
    else:
        value = at(hl.min(hl.likely(micropanel * width + line), lines - 1))
    zero = hl.cast(inputs[matrix.name].type(), 0)
    return hl.select(k < depth, hl.likely(value), zero) if is_short else value
