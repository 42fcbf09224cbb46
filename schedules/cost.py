"""One model of a core's time, by which every rule compares its candidates.

The unit is the issue of one vector multiply-add, which is half a cycle on a core with two ports.
"""

import math
from dataclasses import replace

from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

LOAD = 1 / 6
"""What a load costs beside arithmetic that hides most of it. It favours the squarer tile."""


def step(tile: Tile, target: Target, fetch: float = 0) -> float:
    """Return the time of one step of the micro-kernel, whose vectors take `fetch` each to arrive.

    The slowest of four things sets it: the arithmetic, the loads, the latency of a sum, and memory.
    """
    arithmetic = tile.broadcasts * (tile.vectors + target.broadcast_cost)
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


def streamed(arithmetic: float, fetch: float, burst: float = math.inf) -> float:
    """Return the time of arithmetic on weights that take `fetch` to arrive.

    Where a weight serves several tiles in turn, the first of them waits for it, and then nothing is
    fetched while the others run. The two overlap the more, the fewer steps there are in a `burst`.
    """
    exposed = min(0.1 + burst / 320, 0.7)
    return max(arithmetic, fetch) + exposed * min(arithmetic, fetch)
