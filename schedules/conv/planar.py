"""The knobs of direct convolution with vectors along a row, for plain data."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, DataPass
from hlprims.problems.scalar import is_light
from hlprims.problems.tensor import Digit, ceil_div, round_up
from hlprims.problems.types import FACTORS, FLOATS
from hlprims.schedules import cost, microkernel
from hlprims.schedules.conv.direct import packed_filters
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    LINE,
    MAX_UNROLL,
    TASKS,
    Knobs,
    Packings,
    check_at_most,
    deferred,
    even_part,
)
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

MAX_GROUP = 4
"""The outputs of a group that is one tile. Wider groups fill enough lanes across their channels."""
SHORT_SUM = 64
"""Terms. A stride costs shuffles at each tap, which only so short a sum's transposes outweigh."""
MOVE = 3
"""Transposing a number takes about as long as so many multiply-adds of a whole vector."""
UNALIGNED = 0.05
"""The share of the time that loads across two cache lines add, once a row has several taps."""
SHORT_ROW, SHORT_ROW_LOSS = 3, 0.1
"""A row of fewer vectors leaves only narrow tiles, which take that share longer."""
OVERLAPPED_FETCH = 1 / 8
"""The share of a panel's fetch from L2 that the arithmetic does not hide."""
MIN_SPAN = 256
"""The output channels that repay a task's own copy of the input."""
RUN = 8 * LINE
"""A shorter run from each of many planes is too little for the prefetcher to follow."""
FEW_INPUTS = 8
"""Fewer input channels are unrolled whole, since a loop over them would be mostly overhead."""


@dataclass(frozen=True)
class PlanarSchedule(Knobs):
    """The transpose of `ConvSchedule`'s tile: inputs are the vectors, and weights are broadcast."""

    is_general: ClassVar[bool] = False
    definition = deferred("conv.nests.planar:DEFINITION")

    vectors: int
    """Vectors of outputs along ow in a tile."""
    channels: int
    """Output channels in a tile."""
    unroll: int = 2
    """Input channels per iteration of the inner loop."""
    columns: int = 1
    """Tiles along a row in a task."""
    span: int = 1
    """Tiles of channels in a task."""

    @property
    def tile(self) -> Tile:
        return Tile(self.channels, self.vectors)

    def weight_layout(self) -> tuple[Digit, ...]:
        """Lay (G, O, I, kd, kh, kw) out in the order in which the loops read it."""
        kernel = map(Digit, (3, 4, 5))
        return (
            Digit(0),
            Digit(1, step=self.channels),
            *kernel,
            Digit(2),
            Digit(1, size=self.channels),
        )

    def packings(self, problem: DataPass, target: Target) -> Packings:
        return packed_filters(problem, self.weight_layout(), target, FACTORS["float32"])

    def check(self, problem: DataPass, target: Target) -> None:
        self.tile.check(target, "channels")
        check_at_most("unroll", self.unroll, MAX_UNROLL)
        if not self._fits_groups(problem.forward):
            raise ValueError(f"channels={self.channels} must be the outputs of one group")

    @classmethod
    def unsupported_reason(cls, problem: DataPass) -> str | None:
        if problem.layout != "plain" or problem.out_layout or problem.dtype not in FLOATS:
            return "with a PlanarSchedule needs plain data, in float32 or bfloat16"
        if problem.rounded_to:
            return "with a PlanarSchedule needs precision='float32'"
        if problem.groups > 1 and problem.forward.group_outputs > MAX_GROUP:
            return f"with a PlanarSchedule needs one group, or groups of up to {MAX_GROUP} outputs"
        if problem.phases > 1 and max(problem.phases, problem.window[-1].kernel) > MAX_UNROLL:
            return (
                f"with a PlanarSchedule needs a stride and kernel of at most {MAX_UNROLL} along w"
            )
        return None

    @classmethod
    def is_preferred(cls, problem: DataPass, target: Target, constants: Collection[str]) -> bool:
        """Whether the lanes that idle at the end of a row cost less than transposing in and out."""
        conv = problem.forward
        row = conv.window[-1]
        is_thin = 2 * conv.group_outputs <= target.lanes
        is_short = row.stride == 2 and conv.group_inputs * windows.taps(conv.window) <= SHORT_SUM
        is_gathered = row.stride > 1 and row.kernel > 1 and not is_short
        if not is_thin and (is_gathered or not is_light(problem.post)):
            return False
        if microkernel.factors_of(problem, target).pack > 1:
            return is_thin  # This nest has no dot products, which would be twice as fast.
        idle = round_up(row.out, cls.default(conv, target).vectors * target.lanes) / row.out - 1
        moves = MOVE * target.lanes * (1 / conv.group_inputs + 1 / conv.group_outputs)
        unaligned = UNALIGNED * (row.kernel > 1)
        short = SHORT_ROW_LOSS * (row.out < SHORT_ROW * target.lanes)
        theirs = round_up(conv.group_outputs, target.lanes) / conv.group_outputs - 1
        return idle + unaligned + short < theirs + moves / windows.taps(conv.window)

    @classmethod
    def default(cls, problem: DataPass, target: Target) -> Self:
        conv = problem.forward
        depth, height, row = conv.window
        across, inputs = ceil_div(row.out, target.lanes), conv.group_inputs

        def time(knobs: Self) -> float:
            # A panel too large for L1 streams from L2.
            fetch = target.l2_fetch * (knobs._panel_bytes(conv, target) > target.l1_bytes)
            step = cost.step(knobs.tile, target, fetch) + fetch * knobs.vectors * OVERLAPPED_FETCH
            return (
                step * ceil_div(across, knobs.vectors) * ceil_div(conv.out_channels, knobs.channels)
            )

        tiles = microkernel.fitting(target.conv.planar_tiles, target, is_long=problem.has_long_sums)
        candidates = (cls(t.vectors, t.broadcasts) for t in tiles if t.vectors <= across)
        best = min((knobs for knobs in candidates if knobs._fits_groups(conv)), key=time)

        # Each task packs its own input, so the channels are cut only if pixels make too few tasks.
        columns = ceil_div(across, best.vectors)
        count = depth.out * height.out * columns
        parts = min(ceil_div(TASKS, count), ceil_div(conv.out_channels, MIN_SPAN))
        # Several tiles together write longer runs, if their input stays in L1.
        together = min(target.l1_bytes // 2 // best._panel_bytes(conv, target), count // TASKS)
        run = ceil_div(RUN, best.vectors * target.lanes)
        room = target.l2_bytes // 2 // best._panel_bytes(conv, target)
        together = max(together, min(run, room, count // TASKS))
        span = ceil_div(ceil_div(conv.out_channels, best.channels), parts)
        if conv.groups > 1:
            # Groups share no input, so a task takes as many as have their panels in L1.
            panel = best._panel_bytes(conv, target) * even_part(columns, together)
            span = even_part(conv.groups, target.l1_bytes // 2 // panel)
        return replace(
            best,
            unroll=best.tile.unroll(
                inputs if inputs < FEW_INPUTS else math.gcd(inputs, target.conv.unroll), target
            ),
            columns=even_part(columns, together),
            span=span,
        )

    def _fits_groups(self, conv: Conv) -> bool:
        return conv.groups == 1 or self.channels == conv.group_outputs

    def _panel_bytes(self, conv: Conv, target: Target) -> int:
        rows = conv.window[0].kernel * conv.window[1].kernel
        return FLOAT_BYTES * conv.group_inputs * rows * self.vectors * target.lanes
