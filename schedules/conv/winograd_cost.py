"""The cost model of Winograd convolution, and of the direct one against which it is weighed."""

import itertools
import math
from typing import TYPE_CHECKING

from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, ConvGeometry, DataPass
from hlprims.problems.tensor import ceil_div
from hlprims.problems.winograd import by_phase, factors_for, phases, taps
from hlprims.schedules import cost
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.conv.winograd import WinogradSchedule

BLOCK_STEPS = 4
"""Adding a block's sums to the rest takes as long as so many steps."""

# These are in the unit of `cost`, for a vector at one point.
TRANSFORM = 8
"""To transform it, on the way in or out."""
MAP_TRAFFIC = 0.75
"""Where memory is slow, moving the map takes longer: this share of a fetch."""
TRANSPOSE = 8
"""To bring it from plain data, or to take it there."""
ROUND, ROUND_ROW = 5, 16
"""To scale and round it, and to find the scale of all the channels' vectors."""
RESCALE = 12
"""The steps that direct convolution of rounded data loses at each tap, to rescale its sums."""
PACK = 2
"""To gather and store each of its weights, with no arithmetic to hide behind."""


def time(knobs: "WinogradSchedule", conv: Conv, target: Target) -> float:
    """Estimate the time for a call whose weights are constant, and come from memory."""
    (down, across), folded = grid_of(knobs.height, knobs.width, conv), by_phase(conv)
    points, products = points_of(knobs.height, knobs.width, folded), products_of(knobs, conv)
    vectors = [ceil_div(k, target.lanes) for k in (steps_of(folded), conv.out_channels)]
    moves = max(TRANSFORM, MAP_TRAFFIC * target.memory_fetch) * points * sum(vectors)
    if conv.rounded_to:
        # The patches are floats until then, in twice as many vectors.
        moves += points * (ROUND_ROW + (TRANSFORM + 2 * ROUND) * vectors[0])
    moves += TRANSPOSE * knobs.height * knobs.width * sum(vectors) * (conv.layout == "plain")
    weights = steps_of(conv) * vectors[1]
    stored = weights * (windows.taps(conv.window) if knobs.transform_weights else products)
    is_near = stays_in_l2(4 * target.lanes * stored, target)

    def band(tiles: int, fetch: float) -> float:
        arithmetic = products * steps_of(conv) * step(knobs, tiles, conv, target)
        if knobs.transform_weights:
            arithmetic += target.winograd.filter_cost * points * folded.in_channels * vectors[1]
        patches = tiles * points * vectors[0]
        if not stays_in_l2(4 * target.lanes * patches, target):
            # The patches leave L2 as they are written, and come back for each tile of channels.
            passes = 2 + ceil_div(conv.out_channels, knobs.channels(target))
            arithmetic += target.l3_fetch * patches * passes
        return cost.streamed(arithmetic, fetch * stored, knobs.prefetch) + tiles * moves

    cuts = itertools.product(_cut(down, knobs.rows), _cut(conv.batch, knobs.images))
    bands = [(knobs.columns * r * m, j * k) for (r, j), (m, k) in cuts if j * k]
    again, first = 0 if is_near else target.l3_fetch, bands[0][0]
    time = ceil_div(across, knobs.columns) * sum(count * band(t, again) for t, count in bands)
    return time + band(first, target.memory_fetch) - band(first, again)


def step(knobs: "WinogradSchedule", patches: int, conv: Conv, target: Target) -> float:
    """Return the time for one input channel and point, through all the output channels."""
    runs = ceil_div(conv.out_channels, knobs.channels(target)) * ceil_div(patches, knobs.tiles)
    channels = conv.in_channels * math.prod(map(phases, conv.window))
    steps = min(knobs.depth, channels) / pack_of(conv)
    return runs * cost.step(knobs.tile(conv), target) * (1 + BLOCK_STEPS / steps)


def direct_cost(conv: ConvGeometry, target: Target, pack: int = 1) -> float:
    """Direct convolution runs at about the peak, and leaves out the taps on padding."""
    real = math.prod(
        axis.out * axis.kernel - sum(math.comb(pad + 1, 2) for pad in _pads(axis)) / axis.stride
        for axis in conv.window
    )
    weights = ceil_div(conv.in_channels, pack) * ceil_div(conv.out_channels, target.lanes)
    fetch = target.memory_fetch * weights * windows.taps(conv.window)
    # The narrowest tile that runs at the peak has two vectors.
    panel_bytes = (
        2 * 4 * target.lanes * ceil_div(conv.in_channels, pack) * windows.taps(conv.window)
    )
    is_prefetched = isinstance(conv, DataPass) and cost.has_room_ahead(panel_bytes, target)
    arithmetic = cost.best(target) * cost.product(pack, target) * conv.batch * real * weights
    # Through a stride, the phases leave Winograd nearly as many sums to rescale.
    if conv.rounded_to and all(axis.stride == 1 for axis in conv.window):
        arithmetic *= 1 + RESCALE * pack / conv.in_channels
    return cost.streamed(arithmetic, fetch, is_prefetched)


def stays_in_l2(nbytes: int, target: Target) -> bool:
    """A quarter of the cache goes to what streams by."""
    return nbytes <= target.l2_bytes * 3 // 4


def products_of(knobs: "WinogradSchedule", conv: Conv) -> int:
    """Count a tile's products for a pair of channels: a point for each output and real tap."""
    axes = zip((knobs.height, knobs.width), conv.window[1:], strict=True)
    if conv.in_channels % knobs.depth:
        return math.prod(phases(axis) * (side + taps(axis) - 1) for side, axis in axes)
    return math.prod(phases(axis) * (side - 1) + axis.kernel for side, axis in axes)


def grid_of(height: int, width: int, conv: ConvGeometry) -> tuple[int, int]:
    """Return the tiles down and across the output."""
    return ceil_div(conv.window[1].out, height), ceil_div(conv.window[2].out, width)


def patch_of(height: int, width: int, conv: ConvGeometry) -> tuple[int, int]:
    return height + conv.window[1].kernel - 1, width + conv.window[2].kernel - 1


def points_of(height: int, width: int, conv: ConvGeometry) -> int:
    return math.prod(patch_of(height, width, conv))


def pack_of(conv: ConvGeometry) -> int:
    return factors_for(conv.dtype, conv.rounded_to).pack


def steps_of(conv: Conv) -> int:
    """Count the packs of input channels. Each is as wide as one float32."""
    return ceil_div(conv.in_channels, pack_of(conv))


def pairs_of(conv: ConvGeometry) -> int:
    return conv.in_channels * conv.out_channels


def _cut(total: int, size: int) -> list[tuple[int, int]]:
    """Return the sizes of the parts, each with how many there are."""
    return [(size, total // size), (total % size, int(total % size > 0))]


def _pads(axis: windows.Axis) -> tuple[int, ...]:
    return tuple(min(max(pad, 0), axis.kernel, axis.out) for pad in (axis.before, axis.after))
