"""The knobs of Winograd convolution, and the cost model that weighs it against direct."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvGeometry,
    DataPass,
)
from hlprims.problems.tensor import CHANNEL_BLOCKS, Digit, ceil_div, round_up
from hlprims.problems.winograd import MAX_PATCH, FilterTransform, unsupported_reason
from hlprims.schedules import cost, microkernel
from hlprims.schedules.conv.weights import WeightTiles
from hlprims.schedules.knobs import MAX_UNROLL, Knobs, Packings, check_at_most, even_part
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition

ACCURATE_PATCH = 7
"""The longest side of a patch that keeps the error within 1e-5 of the largest output."""
MAX_BAND = 1024
BAND_TILES = 56
"""The uses of each weight that hide its fetch from memory."""
SPAN = 128
"""The channels that use each transformed number enough to repay its transform."""

# These are in the unit of `cost`.
TRANSFORM = 8
"""To transform a vector for one point, on the way in or out."""
FETCH = 0.6
"""To bring a lane's worth of weights from beyond L2."""
PACK = 4
"""To gather and store a lane's worth of weights, with no arithmetic to hide behind."""
MARGIN = 1.15
"""How far ahead the model must put Winograd, to be sure that it is not behind."""


@dataclass(frozen=True)
class WinogradSchedule(Knobs):
    """The tile of outputs, a register tile of such tiles, and the band that shares the weights."""

    algorithm: ClassVar[str] = "winograd"
    is_general: ClassVar[bool] = False

    height: int
    width: int
    """Outputs along oh and ow in a tile: the m of F(m, r)."""
    tiles: int
    """Tiles in a register tile."""
    vectors: int
    """Vectors of output channels in a register tile."""
    depth: int = 128
    """Input channels that are summed in registers."""
    unroll: int = 2
    """Input channels per iteration of the inner loop."""
    columns: int = 8
    """The most tiles across a band."""
    rows: int = 4
    images: int = 1
    shared: bool = False
    """Whether all threads work on one band at a time, and so divide the weights between them."""

    def channels(self, target: Target) -> int:
        return self.vectors * target.lanes

    def channel_step(self, conv: Conv, target: Target) -> int:
        """The output channels that are finished together, which are whole blocks."""
        return math.lcm(
            self.channels(target), CHANNEL_BLOCKS.get(conv.out_layout or conv.layout, 1)
        )

    def stores_tiles(self, conv: Conv, target: Target) -> bool:
        """Whether a tile can go from its registers straight to the output, as whole vectors."""
        layout = conv.out_layout or conv.layout
        return (
            CHANNEL_BLOCKS.get(layout, conv.out_channels) % target.lanes == 0 and layout != "plain"
        )

    @property
    def tile(self) -> Tile:
        return Tile(self.tiles, self.vectors)

    def weight_layout(self, conv: Conv, target: Target) -> tuple[Digit, ...]:
        """Lay (O, I, rows of points, columns of points) out in the order of the loops."""
        tile = self.channels(target)
        tiles = round_up(conv.out_channels, self.channel_step(conv, target)) // tile
        return (Digit(0, tile, tiles), Digit(2), Digit(3), Digit(1), Digit(0, size=tile))

    def packings(self, problem: DataPass, target: Target) -> Packings:
        filters = replace(problem.filters("w"), labels=("oc", "ic"))
        is_backward = isinstance(problem, ConvBackwardData)
        layout = self.weight_layout(problem.forward, target)
        transform = FilterTransform(
            filters, (self.height, self.width), is_backward, layout, dynamic=()
        )
        return {"w": (transform, FilterSchedule())}

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.conv.nests import winograd

        return winograd.DEFINITION

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return unsupported_reason(problem)

    @classmethod
    def is_preferred(cls, problem: DataPass, target: Target, constants: Collection[str]) -> bool:
        conv, knobs = problem.forward, cls.default(problem, target)
        ours, direct = knobs.cost(conv, target), _direct_cost(conv, target)
        if "w" not in constants:
            ours += PACK * _pairs(conv) * _points(knobs.height, knobs.width, conv) / 2
            direct += PACK * _pairs(conv) * windows.taps(conv.window) / 2
        return ours * MARGIN < direct

    def check(self, problem: DataPass, target: Target) -> None:
        _check_tile(self.height, self.width, problem)
        self.tile.check(target, "tiles")
        check_at_most("unroll", self.unroll, MAX_UNROLL)
        check_at_most("columns x rows x images", self.columns * self.rows * self.images, MAX_BAND)
        if self.images > 1 and "ih" in problem.dynamic:
            raise ValueError("images must be 1 where the height is a run-time value")
        if self.images > 1 and self.rows * self.height < problem.forward.window[1].out:
            raise ValueError("a band of several images must have all the rows of each")

    @classmethod
    @functools.lru_cache(maxsize=64)
    def default(cls, problem: DataPass, target: Target) -> Self:
        conv = problem.forward
        bands = [b for tile in _tiles(conv) for b in cls(*tile, 1, 1)._bands(conv, target)]
        candidates = (
            replace(
                band,
                tiles=tile.broadcasts,
                vectors=tile.vectors,
                unroll=tile.unroll(math.gcd(target.winograd.unroll, conv.in_channels), target),
            )
            for band in bands
            for tile in microkernel.fitting(target.winograd.tiles, target)
            if tile.broadcasts > 1
        )
        return min(candidates, key=lambda knobs: knobs.cost(conv, target))

    def _bands(self, conv: Conv, target: Target) -> Iterator[Self]:
        """Yield a few shapes of band: small if the weights stay in L2, and else large."""
        down, across = _grid(self.height, self.width, conv)
        weight_bytes = 4 * _points(self.height, self.width, conv) * _pairs(conv)
        most = BAND_TILES // 2 if weight_bytes <= target.l2_bytes * 3 // 4 else BAND_TILES
        # The longest patches magnify the rounding of the sums most, so they keep theirs short.
        depth = 64 if ACCURATE_PATCH in _patch(self.height, self.width, conv) else 128
        depth = even_part(ceil_div(conv.in_channels, 16), depth // 16) * 16
        for size in (most, most * 3 // 4, most * 5 // 4):
            columns = even_part(across, size)
            rows = even_part(down, size // columns)
            if "ow" in conv.dynamic:
                # The last band across is computed whole, so keep it as narrow as the weights allow.
                columns = 8 if most == BAND_TILES else 2
                rows = size // columns
            images = max(size // (down * across), 1) if "ih" not in conv.dynamic else 1
            bands = ceil_div(down, rows) * ceil_div(across, columns) * ceil_div(conv.batch, images)
            shared = bands < 8 and conv.out_channels >= 128
            yield replace(
                self, depth=depth, columns=columns, rows=rows, images=images, shared=shared
            )

    def cost(self, conv: Conv, target: Target) -> float:
        """Estimate the time for a call with constant weights."""
        down, across = _grid(self.height, self.width, conv)
        points = _points(self.height, self.width, conv)
        step, fetch = cost.step(self.tile, target), _fetch_cost(points, conv, target)
        # Adding a block's sums to the rest costs about three steps.
        steps = conv.in_channels + 3 * ceil_div(conv.in_channels, self.depth)
        steps *= ceil_div(conv.out_channels, self.channels(target))

        def band(tiles: int) -> float:
            multiply = steps * ceil_div(tiles, self.tiles) * step
            moved = sum(ceil_div(k, target.lanes) for k in (conv.in_channels, conv.out_channels))
            return fetch + points * (multiply + tiles * moved * _transform_cost(conv, target))

        cuts = itertools.product(_cut(down, self.rows), _cut(conv.batch, self.images))
        strips = ceil_div(across, self.columns)
        return strips * sum(j * k * band(self.columns * r * m) for (r, j), (m, k) in cuts)


@dataclass(frozen=True)
class WinogradWeightsSchedule(WeightTiles):
    """As for the direct gradient, with chunks counted in tiles of outputs."""

    algorithm: ClassVar[str] = "winograd"
    is_general: ClassVar[bool] = False

    height: int = 4
    width: int = 4

    def grid(self, conv: ConvBackwardWeights) -> tuple[int, int]:
        return _grid(self.height, self.width, conv)

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.conv.nests import winograd

        return winograd.WEIGHTS

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return unsupported_reason(problem)

    @classmethod
    def is_preferred(
        cls, problem: ConvBackwardWeights, target: Target, constants: Collection[str]
    ) -> bool:
        ours = cls.default(problem, target).cost(problem, target)
        return ours * MARGIN < _direct_cost(problem, target)

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        _check_tile(self.height, self.width, problem)
        super().check(problem, target)
        check_at_most("columns x rows x images", self.columns * self.rows * self.images, MAX_BAND)

    @classmethod
    def default(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        tile = min(cls.fitting(target), key=lambda tile: tile.pixel_cost(problem, target))
        sized = (replace(tile, height=height, width=width) for height, width in _tiles(problem))
        knobs = min(sized, key=lambda knobs: knobs.cost(problem, target))
        grid = knobs.grid(problem)
        knobs = knobs.with_chunks(*grid, BAND_TILES + 8)
        # Every task transforms its own patches and tiles, so its spans are long and about equal.
        counts = (problem.in_channels, problem.out_channels)
        for span in (SPAN, SPAN // 2):
            inputs, outputs = (
                step * even_part(ceil_div(count, step), ceil_div(span, step))
                for count, step in zip(counts, knobs.steps(target), strict=True)
            )
            knobs = replace(knobs, inputs=inputs, outputs=outputs)
            knobs = knobs.with_splits(problem, *grid, pixels=BAND_TILES)
            if knobs.tasks(problem) * knobs.shares * knobs.lots >= 4:
                break
        return knobs

    def cost(self, conv: ConvBackwardWeights, target: Target) -> float:
        tiles = conv.batch * math.prod(_grid(self.height, self.width, conv))
        spans = (min(count, SPAN) for count in (conv.in_channels, conv.out_channels))
        transforms = sum(_transform_cost(conv, target) / span for span in spans)
        # Each point's sums are also cleared, added to and transformed back.
        steps = tiles * (1.1 + transforms) + 2 * TRANSFORM
        pairs = round_up(conv.in_channels, target.lanes) * conv.out_channels
        return _points(self.height, self.width, conv) * steps * pairs / target.lanes


@dataclass(frozen=True)
class FilterSchedule(Knobs):
    """The transform of the weights has nothing to choose."""

    algorithm: ClassVar[str] = "winograd"

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.conv.nests import winograd

        return winograd.FILTERS

    @classmethod
    def default(cls, problem: FilterTransform, target: Target) -> Self:
        return cls()


def _direct_cost(conv: ConvGeometry, target: Target) -> float:
    """Direct convolution runs at about the peak, and leaves out the taps on padding."""
    taps = math.prod(
        axis.out * axis.kernel - sum(math.comb(pad + 1, 2) for pad in _pads(axis))
        for axis in conv.window
    )
    # It is charged for its loads as Winograd's best register tile is.
    steps = 1.1 * conv.batch * taps * conv.in_channels * ceil_div(conv.out_channels, target.lanes)
    return steps + _fetch_cost(windows.taps(conv.window), conv, target) / 2


def _fetch_cost(points: int, conv: ConvGeometry, target: Target) -> float:
    weights = points * _pairs(conv)
    return FETCH * weights if 4 * weights > target.l2_bytes * 3 // 4 else 0


def _pads(axis: windows.Axis) -> tuple[int, ...]:
    return tuple(min(max(pad, 0), axis.kernel, axis.out) for pad in (axis.before, axis.after))


def _transform_cost(conv: ConvGeometry, target: Target) -> float:
    """Plain data is gathered and scattered a number at a time."""
    return TRANSFORM + 1.5 * target.lanes * (conv.layout == "plain")


def _tiles(conv: ConvGeometry) -> Iterator[tuple[int, int]]:
    """Yield the accurate tiles, as height and width. An axis with one tap has nothing to save."""
    heights, widths = (
        range(2, ACCURATE_PATCH - axis.kernel + 2) if axis.kernel > 1 else (1,)
        for axis in conv.window[1:]
    )
    return itertools.product(heights, widths)


def _check_tile(height: int, width: int, conv: ConvGeometry) -> None:
    for name, side, axis in zip(("height", "width"), (height, width), conv.window[1:], strict=True):
        check_at_most(f"with {axis.kernel} taps, {name}", side, MAX_PATCH + 1 - axis.kernel)


def _grid(height: int, width: int, conv: ConvGeometry) -> tuple[int, int]:
    """Return the tiles down and across the output."""
    return ceil_div(conv.window[1].out, height), ceil_div(conv.window[2].out, width)


def _patch(height: int, width: int, conv: ConvGeometry) -> tuple[int, int]:
    return height + conv.window[1].kernel - 1, width + conv.window[2].kernel - 1


def _points(height: int, width: int, conv: ConvGeometry) -> int:
    return math.prod(_patch(height, width, conv))


def _pairs(conv: ConvGeometry) -> int:
    return conv.in_channels * conv.out_channels


def _cut(total: int, size: int) -> list[tuple[int, int]]:
    """Return the sizes of the parts, each with how many there are."""
    return [(size, total // size), (total % size, int(total % size > 0))]
