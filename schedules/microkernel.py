"""The micro-kernel: a tile of sums that stays in registers while a reduction runs.

At each step a few vectors are loaded, a few numbers are broadcast, and their outer product is added
to the tile. Direct convolution, its gradients, Winograd's products and GEMM differ only in which
axis is which.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hlprims.schedules.knobs import check_registers
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    import halide as hl


@dataclass(frozen=True)
class Tile:
    broadcasts: int
    vectors: int
    pack: int = 1
    """The products that one instruction adds into a lane: 1 for float32, and 2 for int16."""
    is_long: bool = False
    """Whether the sums are float64, in two registers each."""

    def registers(self, target: Target) -> int:
        """Count the sums, the shorter side of the outer product, and one value of the longer."""
        sums = self.broadcasts * self.vectors
        held = sums + min(self.broadcasts, self.vectors) + 1
        # A float64 sum takes a second register, and a product two more while it is converted.
        return held + target.spare_registers(self.pack) + (sums + 2) * self.is_long

    def unroll(self, most: int, target: Target) -> int:
        """Return how many steps can be unrolled without a spill.

        Between unrolled steps LLVM lets a sum move into the register of a product, or of a
        broadcast that is used only once. That takes up to a spare register for each sum.
        """
        may_move = self.vectors == 1 or target.spare_registers(self.pack)
        return 1 if may_move and 2 * self.broadcasts * self.vectors >= target.registers else most

    def check(self, target: Target, broadcasts: str, vectors: str = "vectors") -> None:
        """Refuse a tile whose operands cannot fit. It may do without the spare registers."""
        needed = self.registers(target) - target.spare_registers(self.pack)
        check_registers(
            f"{self.broadcasts} {broadcasts} by {self.vectors} {vectors}", needed, target
        )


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
    passes: int = 1,
    ragged: bool = False,
) -> None:
    """Keep `sums`, which is computed a tile at a time, in registers.

    `vectors` and `broadcasts` are its axes, and `steps` the loops of its reduction, innermost
    first. The first is unrolled `unroll` times. With several `passes`, interleaved tiles each run
    the whole reduction in turn. A `ragged` tile may have fewer broadcasts than it has room for.
    """
    import halide as hl

    lane, vector, each_pass, row = hl.vars("lane vector pass row")
    first, *others = broadcasts
    sums.reorder_storage(vectors, first).bound_extent(vectors, tile.vectors * passes * lanes)
    update = sums.update()
    for stage in (sums, update):
        stage.split(vectors, vector, lane, lanes).split(vector, vector, each_pass, passes)
        if ragged:
            stage.split(first, first, row, tile.broadcasts, hl.TailStrategy.GuardWithIf)
        else:
            stage.rename(first, row)
        stage.vectorize(lane).never_partition_all()
        for loop in (each_pass, vector, row, *others):
            stage.unroll(loop)
    if ragged:
        sums.bound_storage(first, tile.broadcasts)
    elif not others:
        sums.bound_extent(first, tile.broadcasts)
    sums.reorder(lane, each_pass, vector, row)

    unrolled = hl.RVar("unrolled")
    update.split(steps[0], steps[0], unrolled, unroll, hl.TailStrategy.GuardWithIf).unroll(unrolled)
    # The inner side of the outer product is the one that stays in registers.
    is_tall = tile.vectors <= tile.broadcasts
    product = [vector, row, *others] if is_tall else [row, *others, vector]
    inside, outside = [] if pack is None else [pack], [first] * ragged
    update.reorder(*inside, lane, *product, unrolled, *steps, each_pass, *outside)
    _as_dot_product(update, tile, pack)


def schedule_dots(
    sums: "hl.Func",
    tile: Tile,
    *,
    lanes: "hl.Var",
    vectors: "hl.Var",
    broadcasts: "hl.Var",
    steps: "hl.RVar",
    pack: "hl.RVar | None" = None,
) -> None:
    """Keep a tile whose lanes lie along the reduction, so that both sides load vectors."""
    axes = (lanes, vectors, broadcasts)
    sums.reorder_storage(*axes).reorder(*axes)
    sums.bound_extent(broadcasts, tile.broadcasts).bound_extent(vectors, tile.vectors)
    update = sums.update().reorder(*([] if pack is None else [pack]), *axes, steps)
    for stage in (sums, update):
        stage.vectorize(lanes).unroll(vectors).unroll(broadcasts)
    _as_dot_product(update, tile, pack)


def _as_dot_product(update: "hl.Stage", tile: Tile, pack: "hl.RVar | None") -> None:
    # Halide turns a sum that is vectorised within the lanes into a dot-product instruction.
    if tile.pack > 1 and pack is not None:
        update.atomic().vectorize(pack)
