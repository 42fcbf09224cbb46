"""What a call costs beside its kernel, and what a first compile costs."""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import hlprims as hp
from hlprims.measure.timing import best_times

FIRST_CALL = """
import sys, time, numpy as np, hlprims as hp
channels, size, kernel = map(int, sys.argv[1:])
x = np.ones((1, size, size, channels), np.float32).transpose(0, 3, 1, 2)
w, bias = np.ones((channels, channels, kernel, kernel), np.float32), np.ones(channels, np.float32)
start = time.perf_counter()
hp.conv(x, w, bias, padding="same", post=[hp.post.relu()], algorithm="direct")
print(time.perf_counter() - start)
"""


def first_call(*shape: int) -> float:
    """Time a new process with an empty cache: importing Halide, two compiles and two links."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_CALL, *map(str, shape)]
        return float(
            subprocess.check_output(command, env=os.environ | {"HLPRIMS_CACHE_DIR": cache})
        )


def new_size() -> float:
    """Time calls that each bring a size not seen before, once the layer has its kernel for any."""
    w, seconds = np.ones((16, 8, 3, 3), np.float32), []
    for height, width in itertools.product(range(10, 25), repeat=2):
        x = np.ones((1, height, width, 8), np.float32).transpose(0, 3, 1, 2)
        start = time.perf_counter()
        hp.conv(x, w, padding=1)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    # The kernel of so small a layer takes next to no time, so the whole call bounds the overhead.
    x, w, bias = (np.ones(shape, np.float32) for shape in [(1, 8, 2, 2), (8, 8, 1, 1), (8,)])
    plan = hp.plan(hp.conv, x, hp.constant(w), hp.constant(bias), post=[hp.post.relu()])
    function = functools.partial(hp.conv, x, w, bias, post=[hp.post.relu()])
    planned, plain = best_times([functools.partial(plan, x, out=plan(x)), function], 0.3, False)
    figures = {
        "A plan with `out=`, whole call on a tiny layer": f"{planned * 1e6:.1f} µs",
        "A plain function, whole call on a tiny layer": f"{plain * 1e6:.1f} µs",
        "A plain function, at a new size": f"{new_size() * 1e3:.2f} ms",
        "First call from an empty cache, 1x1": f"{first_call(256, 14, 1):.2f} s",
        "First call from an empty cache, 3x3": f"{first_call(64, 56, 3):.2f} s",
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
