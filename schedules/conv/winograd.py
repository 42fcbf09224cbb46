"""The knobs of Winograd convolution, and the rule that chooses them."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, ConvBackwardData, ConvGeometry, DataPass
from hlprims.problems.tensor import CHANNEL_BLOCKS, Digit, Layout, ceil_div, round_up
from hlprims.problems.winograd import (
    MAX_PATCH,
    FilterTransform,
    by_phase,
    safe_ratio,
    unsupported_reason,
)
from hlprims.schedules import cost, microkernel
from hlprims.schedules.conv import winograd_cost
from hlprims.schedules.conv.winograd_cost import (
    PACK,
    direct_cost,
    grid_of,
    pack_of,
    pairs_of,
    patch_of,
    products_of,
    stays_in_l2,
    steps_of,
)
from hlprims.schedules.knobs import (
    LINE,
    MAX_UNROLL,
    Knobs,
    Packings,
    check_at_most,
    even_part,
    largest_divisor,
)
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.reorder.knobs import packing
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition

ACCURATE_PATCH = 7
"""The longest side of a patch that keeps the error within 1e-5 of the largest output."""
ROUNDED_PATCH = 6
"""In int16, the longest whose error stays near that of direct convolution."""
USUAL_RATIO = 8
"""In a trained network, a patch's largest magnitude is seldom more times a window's than this."""
MAX_BAND = 1024
BAND_TILES = 56
"""The uses of each weight that hide its fetch from memory."""
BAND_SHARES = (1, 0.75, 1.25, 0.5)
"""Of that, the sizes to try: one may divide the map, or the register tile, better."""
FILTER_DEPTH = 32
"""The input channels whose weights are transformed at a time, which then stay in L1."""
ROUNDING_DEPTH = 128
"""The terms that a register adds up. The longest patches magnify their rounding, and take half."""
SHORTER_DEPTHS = (ROUNDING_DEPTH, 4 * LINE, 2 * LINE, LINE)
FEW_ROWS = 16
"""Fewer rows of tiles do not go round many threads."""
FEW_BANDS = 8
MANY_CHANNELS = 128
"""With fewer bands and so many output channels, threads do better to divide the weights."""
ANY_WIDTH_COLUMNS = (8, 2)
"""The tiles across a band of a map of any width: if the weights are far, and if they are in L2."""
MARGIN = 1.08
"""How far ahead the model must put Winograd, to be sure that it is not behind."""


@dataclass(frozen=True)
class WinogradSchedule(Knobs):
    """The tile of outputs, a register tile of such tiles, and the band that shares the weights."""

    algorithm: ClassVar[str] = "winograd"
    is_general: ClassVar[bool] = False
    reads_bands: ClassVar[bool] = False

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
    """Whether threads that outnumber the bands work on one at a time, and divide the weights."""
    copy_input: bool = False
    """Whether a band's input is first copied, padded and with channels innermost."""
    transform_weights: bool = False
    """Whether the weights stay as small as they came, and each band transforms them again."""
    prefetch: bool = False
    """Whether the runs of tiles fetch the next block of weights, each its share."""
    fallback: bool = False
    """Whether the tiles that mix unlike magnitudes are computed directly. "auto" turns it on."""

    def band(self) -> int:
        """The most tiles in a band."""
        return self.columns * self.rows * self.images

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

    def tile(self, conv: ConvGeometry) -> Tile:
        return Tile(self.tiles, self.vectors, pack_of(conv))

    def filter_transform(self, problem: DataPass, layout: Layout = "plain") -> FilterTransform:
        filters = replace(problem.filters("w"), labels=("oc", "ic"))
        tile, (_, down, across) = (self.height, self.width), problem.window
        is_backward = isinstance(problem, ConvBackwardData)
        return FilterTransform(
            filters,
            tile,
            is_backward,
            layout,
            (down.stride, across.stride),
            not self.transform_weights,
            problem.precision,
            dynamic=(),
        )

    def packings(self, problem: DataPass, target: Target) -> Packings:
        """Lay the weights out in the order of the loops, a tile of output channels at a time."""
        conv, tile = problem.forward, self.channels(target)
        tiles = round_up(conv.out_channels, self.channel_step(conv, target)) // tile
        if self.transform_weights:
            outputs, inputs = (1, 0) if isinstance(problem, ConvBackwardData) else (0, 1)
            layout = (
                Digit(outputs, tile, tiles),
                *map(Digit, (inputs, 2, 3, 4)),
                Digit(outputs, size=tile),
            )
            return {"w": packing(problem.filters("w"), layout, target)}
        pack = pack_of(conv)
        steps = (Digit(2), Digit(3), Digit(1, step=pack))
        layout = (
            Digit(0, tile, tiles),
            *steps,
            Digit(0, size=tile),
            *[Digit(1, size=pack)] * (pack > 1),
        )
        return {"w": (self.filter_transform(problem, layout), FilterSchedule())}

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
        pack = microkernel.factors_of(problem, target).pack
        ours, direct = winograd_cost.time(knobs, conv, target), direct_cost(conv, target, pack)
        if "w" not in constants:
            each, raw = PACK * pairs_of(conv), windows.taps(conv.window)
            ours += each * (raw if knobs.transform_weights else products_of(knobs, conv))
            direct += each * raw
        return ours * MARGIN < direct

    def for_auto(self, problem: DataPass) -> Self:
        """Fall back, and shorten sums whose rounding would make ordinary data do so."""
        if pack_of(problem) > 1:
            return self
        along = self.filter_transform(problem).matrices
        count = by_phase(problem.forward).in_channels
        depths = [self.depth, *(depth for depth in SHORTER_DEPTHS if depth < self.depth)]
        depth = max(depths, key=lambda d: min(safe_ratio(along, count, d), USUAL_RATIO))
        return replace(self, depth=depth, fallback=True)

    def check(self, problem: DataPass, target: Target) -> None:
        check_tile(self.height, self.width, by_phase(problem.forward))
        self.tile(problem).check(target, "tiles")
        if not self.filter_transform(problem).matrices:
            raise ValueError(f"tiles of {self.height}x{self.width} could overflow on 8-bit data")
        if pack_of(problem) > 1 and (self.transform_weights or self.depth % 2):
            raise ValueError("integers need an even depth, and transform_weights=False")
        if pack_of(problem) > 1 and self.fallback:
            raise ValueError("sums of integers have no fallback")
        if problem.forward.in_channels % pack_of(problem) and not self.copy_input:
            raise ValueError("integers with an odd number of channels need copy_input")
        check_at_most("unroll", self.unroll, MAX_UNROLL)
        check_at_most("columns x rows x images", self.band(), MAX_BAND)
        if self.images > 1 and "ih" in problem.dynamic:
            raise ValueError("images must be 1 where the height is a run-time value")
        if self.images > 1 and self.rows * self.height < problem.forward.window[1].out:
            raise ValueError("a band of several images must have all the rows of each")

    def band_unit(self, problem: DataPass) -> int:
        return self.height

    def estimate(self, problem: DataPass, target: Target) -> float:
        return winograd_cost.time(self, problem.forward, target)

    @classmethod
    @functools.lru_cache(maxsize=64)
    def default(cls, problem: DataPass, target: Target) -> Self:
        conv = problem.forward
        fitting = microkernel.fitting(target.winograd.tiles, target, pack_of(conv))
        tiles, candidates = [tile for tile in fitting if tile.broadcasts > 1], []
        sides = set(accurate_tiles(by_phase(conv)))
        # Along rows alone the transform saves less, but its weights are hardly larger.
        for height, width in sorted(sides | {(1, width) for _, width in sides}):
            if not cls(height, width, 1, 1).filter_transform(problem).matrices:
                continue
            for band in cls(height, width, 1, 1)._bands(conv, target):
                # Try the register tile that divides the band best, and the best that holds it all.
                count = band.filled_band(conv)
                for some in filter(None, (tiles, [t for t in tiles if t.broadcasts == count])):
                    tiled = (band._with_tile(tile, conv, target) for tile in some)
                    best = min(tiled, key=lambda k: winograd_cost.step(k, count, conv, target))
                    candidates.append(best)
        return min(candidates, key=lambda knobs: winograd_cost.time(knobs, conv, target))

    def _with_tile(self, tile: Tile, conv: Conv, target: Target) -> Self:
        """A block of weights that is read from L2 again would hold up the prefetch of the next."""
        in_l1 = target.l1_bytes // 2 // (4 * target.lanes * tile.vectors) * tile.pack
        is_long = self.prefetch and self.depth > in_l1 >= LINE
        depth = _even_depth(in_l1, conv) if is_long else self.depth
        most = math.gcd(target.winograd.unroll, steps_of(conv))
        unroll = tile.unroll(most, target, self.prefetch)
        return replace(
            self, tiles=tile.broadcasts, vectors=tile.vectors, depth=depth, unroll=unroll
        )

    def _bands(self, strided: Conv, target: Target) -> Iterator[Self]:
        """Yield a few shapes of band: small if the weights stay in L2, and else large."""
        conv = by_phase(strided)
        down, across = grid_of(self.height, self.width, conv)
        pack = pack_of(conv)
        weight_bytes = 4 * products_of(self, strided) * pairs_of(strided) // pack
        is_near = stays_in_l2(weight_bytes, target)
        most = BAND_TILES // 2 if is_near else BAND_TILES
        is_longest = ACCURATE_PATCH in patch_of(self.height, self.width, conv)
        depth = ROUNDING_DEPTH // 2 if is_longest else ROUNDING_DEPTH * pack
        # Few channels would make short vectors, and plain data gathered ones.
        copy = conv.layout == "plain" or strided.in_channels < target.lanes
        copy = copy or strided.in_channels % pack > 0
        for size in (int(most * share) for share in BAND_SHARES):
            columns = even_part(across, size)
            rows = even_part(down, size // columns)
            if "ow" in conv.dynamic and not conv.is_row:
                # The last band across is computed whole, so keep it as narrow as the weights allow.
                columns = ANY_WIDTH_COLUMNS[is_near]
                rows = size // columns
            images = max(size // (down * across), 1) if "ih" not in conv.dynamic else 1
            bands = ceil_div(down, rows) * ceil_div(across, columns) * ceil_div(conv.batch, images)
            # Otherwise the threads get bands, down to one row of tiles, and each reads all weights.
            finest = down * ceil_div(across, columns) * conv.batch
            shared = finest < FEW_ROWS or (bands < FEW_BANDS and conv.out_channels >= MANY_CHANNELS)
            prefetch = not is_near or (
                bands == 1 and cost.is_worth_prefetching(weight_bytes, target)
            )
            band = replace(
                self, columns=columns, rows=rows, images=images, shared=shared, copy_input=copy
            )
            yield replace(band, depth=_even_depth(depth, strided), prefetch=prefetch)
            if not is_near and pack == 1:
                # The phases of a stride read the same taps in turn, which no prefetch follows.
                short, in_order = _even_depth(FILTER_DEPTH, strided), conv == strided
                yield replace(band, depth=short, transform_weights=True, prefetch=in_order)

    def filled_band(self, conv: Conv) -> int:
        """Count the tiles that this problem has for a band."""
        return min(self.band(), conv.batch * math.prod(grid_of(self.height, self.width, conv)))


@dataclass(frozen=True)
class PolyphaseSchedule(WinogradSchedule):
    """Winograd for a strided layer, each of whose phases is an unstrided one."""

    algorithm: ClassVar[str] = "polyphase"

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return unsupported_reason(problem, is_strided=True)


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


def _even_depth(most: int, conv: Conv) -> int:
    """Return whole cache lines of channels. With a stride, a block had best lie in one phase."""
    channels = by_phase(conv).in_channels
    half = LINE // 2
    if channels > conv.in_channels >= LINE and conv.in_channels % half == 0:
        return half * largest_divisor(conv.in_channels // half, most // half)
    return LINE * even_part(ceil_div(channels, LINE), most // LINE)


def accurate_tiles(conv: ConvGeometry) -> Iterator[tuple[int, int]]:
    """Yield the accurate tiles, as height and width. An axis with one tap has nothing to save."""
    longest = ROUNDED_PATCH if conv.rounded_to else ACCURATE_PATCH
    heights, widths = (
        range(2, longest - axis.kernel + 2) if axis.kernel > 1 else (1,) for axis in conv.window[1:]
    )
    return itertools.product(heights, widths)


def check_tile(height: int, width: int, conv: ConvGeometry) -> None:
    for name, side, axis in zip(("height", "width"), (height, width), conv.window[1:], strict=True):
        check_at_most(f"with {axis.kernel} taps, {name}", side, MAX_PATCH + 1 - axis.kernel)
