"""The micro-kernel: a tile of sums that stays in registers while a reduction runs.

At each step a few vectors are loaded, a few numbers are broadcast, and their outer product is added
to the tile. Direct convolution, its gradients, Winograd's products and GEMM differ only in which
axis is which.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hlprims.problems import types
from hlprims.problems.gemm import Gemm
from hlprims.problems.problem import Problem
from hlprims.problems.types import FACTORS, Factors
from hlprims.schedules.knobs import check_registers, largest_divisor
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    import halide as hl

    from hlprims.algorithms.base import Prefetch

FEW_REGISTERS = 16
TALL = 8
"""LLVM loses track of the registers in a tile of more broadcasts."""


@dataclass(frozen=True)
class Tile:
    broadcasts: int
    vectors: int
    pack: int = 1
    """The products that one instruction adds into a lane: 1, 2 for 16 bits, or 4 for bytes."""
    is_long: bool = False
    """Whether the sums are float64, in two registers each."""

    def registers(self, target: Target) -> int:
        """Count the sums, the shorter side of the outer product, and one value of the longer."""
        sums = self.broadcasts * self.vectors
        held = sums + (min(self.broadcasts, self.vectors) + 1) * target.terms_apart(self.pack)
        # A float64 sum takes a second register, and a product two more while it is converted.
        return held + target.spare_registers(self.pack) + (sums + 2) * self.is_long

    def unroll(self, most: int, target: Target, prefetches: bool = False) -> int:
        """Return how many steps can be unrolled without a spill.

        Between unrolled steps LLVM lets a sum move into the register of a product, or of a
        broadcast that is used only once. That takes up to a spare register for each sum. It also
        loads later steps' operands early, the more so after a prefetch, and may run out of them.
        Where products read a lane, it pairs up the loads of neighbouring steps, to the same effect.
        """
        may_move = self.vectors == 1 or target.spare_registers(self.pack)
        may_move = may_move or target.architecture.multiplies_by_lane
        if may_move and 2 * self.broadcasts * self.vectors >= target.registers:
            return 1
        free = target.registers - self.registers(target)
        if prefetches and self.broadcasts > TALL:
            return largest_divisor(most, min(free, 2))
        is_tight = target.registers <= FEW_REGISTERS and 1 < free <= self.vectors + 1
        return largest_divisor(most, 2) if is_tight else most

    def check(self, target: Target, broadcasts: str, vectors: str = "vectors") -> None:
        """Refuse a tile whose operands cannot fit. It may do without the spare registers."""
        needed = self.registers(target) - target.spare_registers(self.pack)
        check_registers(
            f"{self.broadcasts} {broadcasts} by {self.vectors} {vectors}", needed, target
        )


def factors_of(problem: Problem, target: Target) -> Factors:
    """Return the form in which the target multiplies the problem's numbers exactly and fastest."""
    data, weights = problem.factors
    if problem.rounded_to:
        return target.byte_factors if target.rounds_to_bytes(problem) else FACTORS["int16"]
    if data.dtype in types.BYTES:
        # Before VNNI the only dot product of bytes saturates, so they are widened.
        is_dot = 4 in target.fused_packs and types.is_symmetric(weights)
        return target.byte_factors if is_dot else FACTORS["int16"]
    # A convolution takes a long sum in float64, which no dot product adds to.
    is_wide = problem.has_long_sums and not isinstance(problem, Gemm)
    if data.dtype == "bfloat16" and (data.dtype not in target.own_types or is_wide):
        return FACTORS["float32"]
    return FACTORS[data.dtype]


def is_factor(dtype: str, terms: int, factors: Factors) -> bool:
    """Whether data can be multiplied where it lies: it has the right type, and whole packs."""
    return dtype == factors.data and terms % factors.pack == 0


def fitting(
    largest: Iterable[tuple[int, int]], target: Target, pack: int = 1, is_long: bool = False
) -> list[Tile]:
    """Return the target's tiles for a primitive, and those with fewer broadcasts, that fit."""
    tiles = (
        Tile(broadcasts, vectors, pack, is_long)
        for most, vectors in largest
        for broadcasts in range(1, most + 1)
    )
    return [tile for tile in tiles if tile.registers(target) <= target.registers]


def schedule(
    sums: "hl.Func",
    tile: Tile,
    lanes: int,
    *,
    vectors: "hl.Var",
    broadcasts: Sequence["hl.Var"],
    steps: Sequence["hl.RVar"],
    unroll: int = 1,
    pack: "hl.RVar | None" = None,
    target: Target | None = None,
    apart: int = 1,
    half: "hl.Var | None" = None,
    passes: int = 1,
    ragged: bool = False,
    prefetch: "Prefetch | None" = None,
) -> "hl.Func":
    """Keep `sums`, which is computed a tile at a time, in registers. Return the Func that loops.

    `vectors` and `broadcasts` are its axes, and `steps` the loops of its reduction, innermost
    first. The first is unrolled `unroll` times. With several `passes`, interleaved tiles each run
    the whole reduction in turn. A `ragged` tile may have fewer broadcasts than it has room for.

    A `pack` of steps is the `target`'s dot product, unless its terms are kept `apart` in so many
    lanes of their own. Those are added up at the end, and a vector then has `lanes` x `apart`
    numbers. Sums of 16 bits have an axis for each `half` of a lane. Each iteration issues its share
    of any `prefetch`.
    """
    import halide as hl

    lane, vector, each_pass, row, term = hl.vars("lane vector pass row term")
    first, *others = broadcasts

    def cut(func: hl.Func, *inner: hl.Var) -> None:
        func.reorder_storage(*inner, vectors, first)
        func.bound_extent(vectors, tile.vectors * passes * lanes)
        if ragged:
            func.bound_storage(first, tile.broadcasts)
        elif not others:
            func.bound_extent(first, tile.broadcasts)
        for stage in (func, func.update()):
            stage.split(vectors, vector, lane, lanes).split(vector, vector, each_pass, passes)
            if ragged:
                stage.split(first, first, row, tile.broadcasts, hl.TailStrategy.GuardWithIf)
            else:
                stage.rename(first, row)
            stage.never_partition_all()
            for loop in (*inner, lane):
                stage.vectorize(loop)
            for loop in (each_pass, vector, row, *others):
                stage.unroll(loop)
        func.reorder(*inner, lane, each_pass, vector, row)

    inside: list[hl.Var | hl.RVar] = [] if pack is None else [pack]
    if apart > 1:
        terms = sums.update().rfactor(pack, term)
        cut(sums)
        sums.update().reorder(pack, lane, vector, row).atomic().vectorize(pack)
        sums, inside = terms.compute_at(sums, hl.Var.outermost()), [term]
        cut(sums, term)
    elif half is not None:
        inside.append(half)
        cut(sums.bound(half, 0, 2), half)
    else:
        cut(sums)

    update, unrolled = sums.update(), hl.RVar("unrolled")
    update.split(steps[0], steps[0], unrolled, unroll, hl.TailStrategy.GuardWithIf).unroll(unrolled)
    # The inner side of the outer product is the one that stays in registers.
    is_tall = tile.vectors <= tile.broadcasts
    product = [vector, row, *others] if is_tall else [row, *others, vector]
    update.reorder(*inside, lane, *product, unrolled, *steps, each_pass, *[first] * ragged)
    if half is not None:
        update.atomic(True).vectorize(pack)  # Halide cannot know that such sums never saturate.
    elif pack is not None:
        _as_dot_product(update, tile, pack, target)
    if prefetch:
        _fetch_ahead(prefetch, sums, steps[0])
    return sums


def schedule_dots(
    sums: "hl.Func",
    tile: Tile,
    *,
    lanes: "hl.Var",
    vectors: "hl.Var",
    broadcasts: "hl.Var",
    steps: "hl.RVar",
    pack: "hl.RVar",
    target: Target,
) -> None:
    """Keep a tile whose lanes lie along the reduction, so that both sides load vectors."""
    axes = (lanes, vectors, broadcasts)
    sums.reorder_storage(*axes).reorder(*axes)
    sums.bound_extent(broadcasts, tile.broadcasts).bound_extent(vectors, tile.vectors)
    update = sums.update().reorder(pack, *axes, steps)
    for stage in (sums, update):
        stage.vectorize(lanes).unroll(vectors).unroll(broadcasts)
    _as_dot_product(update, tile, pack, target)


def _fetch_ahead(prefetch: "Prefetch", sums: "hl.Func", loop: "hl.RVar") -> None:
    import halide as hl

    ahead = prefetch.ahead.compute_at(sums, loop)
    line, *place = ahead.args()
    for axis in place:
        ahead.bound_extent(axis, 1)
    ahead.bound(line, 0, prefetch.lines).unroll(line)
    # By position an ImageParam is taken for its inlined Func, whose prefetch Halide drops.
    named = {"image": prefetch.buffer, "at": line, "from": line, "offset": 0}
    ahead.prefetch(**named, strategy=hl.PrefetchBoundStrategy.NonFaulting)


def _as_dot_product(update: "hl.Stage", tile: Tile, pack: "hl.RVar", target: Target | None) -> None:
    if target and target.terms_apart(tile.pack) > 1:
        update.unroll(pack)
    elif tile.pack > 1:
        # Halide turns a sum that is vectorised within the lanes into a dot-product instruction.
        update.atomic().vectorize(pack)
