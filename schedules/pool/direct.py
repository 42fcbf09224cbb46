"""The knobs of pooling as its formula stands, which is also how oneDNN's kernel runs it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from hlprims.problems.pool import MaxPool, Pool
from hlprims.problems.tensor import CHANNEL_BLOCKS
from hlprims.schedules.knobs import MAX_UNROLL, Knobs, check_at_most
from hlprims.schedules.pool.windows import MAX_TILE
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition


@dataclass(frozen=True)
class DirectPoolSchedule(Knobs):
    """One row of outputs in registers, which visit every real tap of their windows."""

    pixels: int
    """Outputs along a row in a tile. Each holds one vector of channels."""
    unroll_columns: bool = True
    """Whether a row of the window is unrolled, so that its taps on padding compile to nothing."""

    @staticmethod
    def block(pool: Pool, target: Target) -> tuple[int, int]:
        """Return the lanes of a vector, and the vectors of a task, which are computed in turn."""
        channels = CHANNEL_BLOCKS.get(pool.layout, min(pool.channels, target.block))
        lanes = min(target.lanes, channels)
        return lanes, channels // lanes

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.pool.nests import direct

        return direct.definition(problem)

    def check(self, problem: Pool, target: Target) -> None:
        check_at_most("pixels", self.pixels, MAX_TILE)
        if self.unroll_columns:
            width = problem.window[-1].kernel
            check_at_most("with unroll_columns, the window's width", width, MAX_UNROLL)

    @classmethod
    def default(cls, problem: Pool, target: Target) -> Self:
        if target.source:
            return cls.source(problem, target)
        return cls._with_pixels(target.pool.pixels, problem)

    @classmethod
    def source(cls, problem: Pool, target: Target) -> Self:
        source = target.source_blocking()
        if isinstance(problem, MaxPool):
            inference, with_indices, backward = source.max_pool
            forward = with_indices if problem.indices else inference
        else:
            forward, backward = source.avg_pool
        pixels = backward if problem.backward else forward
        pixels -= source.bfloat16_fewer * (problem.dtype == "bfloat16")
        return cls._with_pixels(pixels, problem)

    @classmethod
    def _with_pixels(cls, pixels: int, problem: Pool) -> Self:
        row = problem.window[-1]
        if problem.has_long_sums and not problem.backward:
            pixels //= 2  # A sum in float64 takes two registers.
        # Unrolled, the gathers of plain data or a test at each tap would take long to compile.
        is_cheap = problem.layout != "plain" and "ow" not in problem.dynamic
        return cls(min(pixels, row.out), unroll_columns=is_cheap and row.kernel <= MAX_UNROLL)
