"""Seeded random layers of ordinary sizes, which no rule was written for."""

import os
import random

COUNT = 24


def layers() -> list[str]:
    """SWEEP_SEED draws others."""
    rng = random.Random(int(os.environ.get("SWEEP_SEED", 0)))
    drawn: list[str] = []
    while len(drawn) < COUNT:
        inputs, outputs = (8 * round(2 * 75 ** rng.random()) for _ in range(2))
        size, kernel = round(7 * (80 / 7) ** rng.random()), rng.choice([1, 1, 2, 3, 3, 4, 5])
        stride = rng.choice([1, 1, 2])
        # A few GFLOP are enough to show a layer's speed.
        if inputs * outputs * (size * kernel / stride) ** 2 < 1e9:
            drawn.append(
                f"mb1ic{inputs}ih{size}oc{outputs}kh{kernel}sh{stride}ph{(kernel - 1) // 2}"
            )
    return drawn
