"""The knobs of the product by weights of a few bits. Both kinds read the same packed weights."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.gemm import Gemm
from hlprims.problems.low_bit_gemm import FEW_ROWS, LEAST_BLOCK, LowBitGemm
from hlprims.problems.tensor import Digit
from hlprims.problems.types import Factors
from hlprims.schedules import microkernel
from hlprims.schedules.gemm.tiles import GemmSchedule
from hlprims.schedules.knobs import Knobs, Packings, deferred
from hlprims.schedules.microkernel import TALL, Tile
from hlprims.schedules.reorder.knobs import packing
from hlprims.schedules.targets import Target

PANEL_VECTORS = 4
"""The columns that lie side by side. One row's sums and their parts then take 8 registers."""


def factors_of(problem: LowBitGemm, target: Target) -> Factors:
    """SSSE3 multiplies pairs of bytes into int16, which such small codes cannot saturate."""
    usual = microkernel.factors_of(problem, target)
    has_room = usual.dtype == "int16" and problem.bits <= 4
    return Factors("int8", 4, "int16") if has_room and "ssse3" in target.cpu_features else usual


def _packings(problem: LowBitGemm, target: Target) -> Packings:
    width = PANEL_VECTORS * target.lanes
    layout = (Digit(0, step=width), Digit(1), Digit(0, size=width))
    return {"blocks": packing(problem.weights, layout, target)}


@dataclass(frozen=True)
class LowBitSchedule(Knobs):
    """A tile unpacks the codes in its registers, as it multiplies them."""

    algorithm: ClassVar[str] = "gemm"
    definition = deferred("gemm.nests.low_bit:IN_REGISTERS")

    rows: int
    vectors: int
    """Of columns: a panel, or an even part of one."""
    prefetch: bool = False
    """Whether a tile fetches the weights that lie a little ahead of it."""

    @classmethod
    def default(cls, problem: LowBitGemm, target: Target) -> Self:
        if problem.rows <= FEW_ROWS:
            return cls(1, PANEL_VECTORS, prefetch=True)
        # The tallest tile unpacks least. Each row has a part and a sum, and all of them share a
        # word, its codes, a mask and a broadcast.
        room = target.registers - 4 - target.spare_registers(factors_of(problem, target).pack)
        tallest = max(rows for rows, _ in target.gemm.tiles)
        return cls(min(room // 2, TALL if target.architecture.multiplies_by_lane else tallest), 1)

    def tile(self, problem: LowBitGemm, target: Target) -> Tile:
        return Tile(self.rows, self.vectors, factors_of(problem, target).pack)

    def check(self, problem: LowBitGemm, target: Target) -> None:
        self.tile(problem, target).check(target, "rows")
        if PANEL_VECTORS % self.vectors:
            raise ValueError(f"vectors must divide a panel's {PANEL_VECTORS}, not {self.vectors}")

    def packings(self, problem: LowBitGemm, target: Target) -> Packings:
        return _packings(problem, target)


@dataclass(frozen=True)
class LowBitPanelSchedule(GemmSchedule):
    """GEMM's own nest, whose copy of a work item's columns unpacks them for all its rows."""

    is_general: ClassVar[bool] = False
    definition = deferred("gemm.nests.low_bit:IN_PANELS")

    @classmethod
    def unsupported_reason(cls, problem: LowBitGemm) -> str | None:
        return "multiplies panels in float32, and so cannot round a" if problem.rounds_a else None

    @classmethod
    def is_preferred(cls, problem: LowBitGemm, target: Target, constants: Collection[str]) -> bool:
        return problem.rows > FEW_ROWS

    def k_unit(self, problem: Gemm) -> int:
        return LEAST_BLOCK

    def packings(self, problem: Gemm, target: Target) -> Packings:
        assert isinstance(problem, LowBitGemm)
        return _packings(problem, target)

    def _must_copy(self, problem: Gemm, target: Target) -> tuple[bool, bool]:
        return False, True
