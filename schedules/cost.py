"""One model of a core's time, by which every rule compares its candidates.

The unit is the issue of one vector multiply-add, which is half a cycle on a core with two ports.
"""

import math
from dataclasses import replace

from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

LOAD = 1 / 6
"""What a load costs beside arithmetic that hides most of it. It favours the squarer tile."""
EXPOSED = 0.8
"""The share of a fetch that the first tile's own arithmetic does not hide."""


def product(pack: int, target: Target) -> int:
    """Return the time to multiply a pack. Only half the pipes widen the product of a lone term."""
    terms = target.terms_apart(pack)
    return 1 if terms == 1 else 2 * terms


def step(tile: Tile, target: Target, fetch: float = 0) -> float:
    """Return the time of one step of the micro-kernel, whose vectors take `fetch` each to arrive.

    The slowest of four things sets it: the arithmetic, the loads, the latency of a sum, and memory.
    """
    arithmetic = tile.broadcasts * (
        tile.vectors * product(tile.pack, target) + target.broadcast_cost
    )
    loads = tile.broadcasts + tile.vectors
    return max(arithmetic, loads, target.chains, fetch * tile.vectors) + loads * LOAD


def sweep(tile: Tile, count: int, target: Target, fetch: float = 0, tail: float = 1) -> float:
    """Return the time of a step for `count` broadcasts, whose last tile may be smaller."""
    whole, left = divmod(count, tile.broadcasts)
    last = step(replace(tile, broadcasts=left), target, fetch) if left else 0
    return whole * step(tile, target, fetch) + tail * last


def best(target: Target) -> float:
    """Return the time of a multiply-add in the best tile of direct convolution."""
    tiles = (Tile(*sides) for sides in target.conv.tiles)
    return min(step(tile, target) / (tile.broadcasts * tile.vectors) for tile in tiles)


def streamed(arithmetic: float, fetch: float, is_prefetched: bool) -> float:
    """Return the time of arithmetic on weights that take `fetch` to arrive.

    Prefetched, it is the larger of the two. It is more where they are alike, since the weights that
    arrive and those that are read wait for the same few buffers. Otherwise the first tile that
    uses a weight waits for it, and nothing is fetched while the others run.
    """
    if is_prefetched:
        return math.hypot(arithmetic, fetch)
    return max(arithmetic, fetch) + EXPOSED * min(arithmetic, fetch)


def is_worth_prefetching(weight_bytes: int, target: Target) -> bool:
    """Fewer weights arrive in about a microsecond, and a prefetch makes Halide compile longer."""
    return weight_bytes > target.l1_bytes // 2


def has_room_ahead(block_bytes: int, target: Target) -> bool:
    """Whether L2 holds a block of weights, the next one, and as much data beside them."""
    return 3 * block_bytes <= target.l2_bytes
