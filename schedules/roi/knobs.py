"""The knobs of ROI pooling, forward and backward."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from hlprims.problems.roi import RoiPool
from hlprims.problems.tensor import CHANNEL_BLOCKS, Digit, ceil_div, round_up
from hlprims.schedules.knobs import (
    LINE,
    Knobs,
    Packings,
    check_at_most,
    deferred,
    even_part,
    largest_divisor,
)
from hlprims.schedules.reorder.knobs import packing
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition

MAX_VECTORS = 16
"""OpenVINO's largest tile has 15, and a maximum with its index then fills 32 registers."""
MAX_PASSES = 4
"""The vectors of SSE4.1 in a block of 16 channels."""


@dataclass(frozen=True)
class RoiSchedule(Knobs):
    """A tile of channels, and the task that takes it through some boxes."""

    vectors: int
    """Vectors of channels in a tile."""
    passes: int = 1
    """Interleaved tiles that are computed in turn, as SSE4.1 does the halves of a block."""
    span: int = 1
    """Tiles that are computed in turn for each bin."""
    boxes: int = 4
    """Boxes in a task. Backward, a task takes them all."""
    copy_input: bool = False
    """Whether the forward pass first copies its input, with each task's channels innermost."""

    def lanes(self, roi: RoiPool, target: Target) -> int:
        return min(target.lanes, CHANNEL_BLOCKS.get(roi.layout, target.lanes))

    def channels(self, roi: RoiPool, target: Target) -> int:
        return self.vectors * self.passes * self.lanes(roi, target)

    def copies(self, roi: RoiPool, target: Target) -> bool:
        """A last tile that is not whole needs the copy too, for its spare channels."""
        stored = round_up(roi.channels, CHANNEL_BLOCKS.get(roi.layout, 1))
        return self.copy_input or stored % (self.span * self.channels(roi, target)) > 0

    def packings(self, problem: RoiPool, target: Target) -> Packings:
        if problem.backward or not self.copies(problem, target):
            return {}
        tile = self.channels(problem, target) * self.span
        layout = (Digit(0), Digit(1, step=tile), Digit(2), Digit(3), Digit(1, size=tile))
        dynamic = tuple(label for label in problem.dynamic if label != "boxes")
        return {"x": packing(problem.src("x"), layout, target, dynamic=dynamic)}

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.roi import nest

        return (nest.BACKWARD if problem.backward else nest.FORWARD)[problem.method]

    def check(self, problem: RoiPool, target: Target) -> None:
        channels = self.channels(problem, target)
        check_at_most("vectors", self.vectors, MAX_VECTORS)
        check_at_most("passes", self.passes, MAX_PASSES)
        check_at_most("span", self.span, ceil_div(problem.channels, channels))
        if channels % CHANNEL_BLOCKS.get(problem.layout, 1):
            raise ValueError(
                f"a tile of {channels} channels is not whole blocks of {problem.layout}"
            )

    @classmethod
    def default(cls, problem: RoiPool, target: Target) -> Self:
        lanes = cls(1).lanes(problem, target)
        unit = CHANNEL_BLOCKS.get(problem.layout, lanes)
        if problem.backward:
            # A task takes a cache line of channels, the fewest that it need share with no other.
            return cls(LINE // lanes)
        units = ceil_div(problem.channels, unit)
        most = target.roi.vectors // len(problem.outputs) * lanes // unit
        count = largest_divisor(units, most)
        # Whole tiles need no copy of the input, which is worth a tile of half the size.
        count = count if 2 * count >= most else even_part(units, most)
        # The result is far larger than the input, so it is the result that is written in order.
        span = ceil_div(units, count) if problem.layout == "channels_last" else 1
        return cls(count * unit // lanes, span=span, copy_input=problem.layout == "plain")

    @classmethod
    def source(cls, problem: RoiPool, target: Target) -> Self:
        block = CHANNEL_BLOCKS.get(problem.layout, target.block)
        blocks = min(target.source_blocking().roi_blocks, ceil_div(problem.channels, block))
        return cls(blocks, passes=ceil_div(block, target.lanes), boxes=1)


@dataclass(frozen=True)
class RoiAlignSchedule(RoiSchedule):
    """The same loop nest, with a bin's samples in place of its elements."""

    definition = deferred("roi.nest:ALIGN")
