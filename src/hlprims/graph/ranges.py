"""The numbers that an activation has held, in constant memory, and the scale that suits them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Scale = tuple[float, int]
"""With its zero point, for uint8."""

DROPPED_BITS = 17
"""A bin is a float32 without these, so it is 1/64 of its number wide, whatever the range."""
SHARES = np.geomspace(0.25, 1, 17)
"""How much of each end of the range a scale may keep."""
STEPS = 255


class Histogram:
    def __init__(self) -> None:
        self.counts = np.zeros(1 << 32 - DROPPED_BITS, np.int64)
        self.low = self.high = np.float32(0)

    def add(self, x: NDArray[Any]) -> None:
        self.low, self.high = x.min(initial=self.low), x.max(initial=self.high)
        # Counting widens its input to 64 bits, which a piece at a time keeps in the cache.
        for piece in np.array_split(x.reshape(-1).view(np.uint32), (x.size >> 16) + 1):
            self.counts += np.bincount(piece >> DROPPED_BITS, minlength=len(self.counts))

    def scale(self) -> Scale | None:
        """Return the one with the least squared error, unless the numbers tell of no range."""
        span = float(self.high) - float(self.low)
        if not 1e-30 < span < 1e30:
            return None
        (bins,) = self.counts.nonzero()
        middles = ((2 * bins + 1) << DROPPED_BITS - 1).astype(np.uint32).view(np.float32)
        x, counts = middles.clip(self.low, self.high).astype(float), self.counts[bins]

        def error(ends: tuple[float, float]) -> float:
            rounding = np.minimum(x**2, ((ends[1] - ends[0]) / STEPS) ** 2 / 12)
            return float(counts @ (rounding + (x - x.clip(*ends)) ** 2))

        lows, highs = (np.unique(end * SHARES) for end in (self.low, self.high))
        low, high = min(((a, b) for a in lows for b in highs), key=error)
        step = float(np.float32((high - low) / STEPS))
        return step, round(-low / step)
