"""The knobs of attention for a few queries, such as one against a cache of keys."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.attention import FEW_QUERIES, Attention
from hlprims.problems.tensor import ceil_div
from hlprims.schedules.attention.tiles import MAX_BLOCK, USUAL_BLOCK
from hlprims.schedules.knobs import Knobs, check_at_most, check_registers, deferred, largest_divisor
from hlprims.schedules.targets import Target

OPERANDS = 2
"""The registers for the two factors of a product."""
SHORT_BLOCK = 64
"""The last block is scored whole, and for one query a step of the running softmax costs little."""


@dataclass(frozen=True)
class AttentionRowSchedule(Knobs):
    """Vectors lie along a head, so keys and values are streamed in the order of their memory."""

    algorithm: ClassVar[str] = "attention"
    is_general: ClassVar[bool] = False
    definition = deferred("attention.nests.rows:DEFINITION")

    keys: int
    """Those whose dot products run together."""
    vectors: int
    """Vectors of the output that are summed in registers."""
    block: int = USUAL_BLOCK
    """Keys between two steps of the running softmax. It is rounded up to whole vectors of tiles."""

    @classmethod
    def is_preferred(cls, problem: Attention, target: Target, constants: Collection[str]) -> bool:
        return problem.queries <= FEW_QUERIES

    @classmethod
    def default(cls, problem: Attention, target: Target) -> Self:
        most, vectors = target.attention.row_vectors, ceil_div(problem.v.shape[-1], target.lanes)
        return cls(most, largest_divisor(vectors, most), SHORT_BLOCK)

    def check(self, problem: Attention, target: Target) -> None:
        sums = max(self.keys, self.vectors)
        check_registers(f"{sums} sums", sums + OPERANDS, target)
        check_at_most("block", self.block, MAX_BLOCK)
