"""The knobs of attention with vectors across the queries."""

from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.attention import Attention
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.schedules import cost, microkernel
from hlprims.schedules.knobs import FLOAT_BYTES, Knobs, check_at_most, deferred, even_part
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

BAND = 256
"""The queries that share each key, which makes its fetch and any copy a small part of the time."""
MAX_TILES = 64
"""In a task, which keeps a running result for each of their queries."""
MIN_BLOCK = 128
"""The keys that repay a step of the running softmax, which rescales every sum."""
USUAL_BLOCK = 256
"""One query's scores then take a kilobyte, and a block's keys and values stay in L2."""
MAX_BLOCK = 4096
"""A block's sums are float32, and a longer one would lose digits."""
FEW_KEYS = 64
"""So few rows of keys stay in cache wherever they lie, and need no copy."""
FEW_USES = 2
"""A copy of the keys is repaid only if more tiles of queries than this read it."""


@dataclass(frozen=True)
class AttentionSchedule(Knobs):
    """Both products broadcast one number of a key or a value, so those are read where they lie."""

    algorithm: ClassVar[str] = "attention"
    definition = deferred("attention.nests.tiles:DEFINITION")

    vectors: int
    """Vectors of queries in a tile."""
    keys: int
    """Keys in a tile of scores."""
    values: int
    """Numbers of a value in a tile of the output."""
    tiles: int = 2
    """Tiles of queries in a task."""
    block: int = USUAL_BLOCK
    """Keys between two steps of the running softmax. It is rounded up to whole tiles."""
    copy: bool = False
    """Whether each block of keys and values is first copied, as float32."""

    def queries(self, target: Target) -> int:
        return self.tiles * self.vectors * target.lanes

    @classmethod
    def default(cls, problem: Attention, target: Target) -> Self:
        depth, width = problem.k.shape[-1], problem.v.shape[-1]
        tiles = microkernel.fitting(target.attention.tiles, target)

        def time(tile: Tile, count: int) -> float:
            across = ceil_div(problem.queries, tile.vectors * target.lanes)
            return across * ceil_div(count, tile.broadcasts) * cost.step(tile, target)

        pairs = ((a, b) for a in tiles for b in tiles if a.vectors == b.vectors)
        scores, output = min(
            pairs,
            key=lambda pair: (
                time(pair[0], problem.keys) * depth + time(pair[1], width) * problem.keys
            ),
        )
        across = scores.vectors * target.lanes
        band = even_part(ceil_div(problem.queries, across), max(BAND // across, 1))
        # A block's keys and values stay in half of L2, and a tile's scores in L1 or nearly.
        fitting = min(target.l2_bytes // 2 // (depth + width), target.l1_bytes // across)
        block = even_part(problem.keys, max(fitting // FLOAT_BYTES, MIN_BLOCK))
        # Rows that lie far apart compete for a few sets of the cache, and a copy's do not.
        copy = problem.k.dtype != "float32" or (problem.keys > FEW_KEYS and band > FEW_USES)
        return cls(scores.vectors, scores.broadcasts, output.broadcasts, band, block, copy)

    def block_size(self) -> int:
        return round_up(self.block, self.keys)

    def check(self, problem: Attention, target: Target) -> None:
        Tile(self.keys, self.vectors).check(target, "keys")
        Tile(self.values, self.vectors).check(target, "values")
        check_at_most("tiles", self.tiles, MAX_TILES)
        check_at_most("block", self.block, MAX_BLOCK)
