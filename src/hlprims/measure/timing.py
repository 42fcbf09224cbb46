"""Timing that is fair to each of several contenders."""

import time
from collections.abc import Callable, Sequence

TURN_SECONDS = 0.004
MIN_ROUNDS = 5
SETTLE_SECONDS = 0.02
"""Long enough for OpenMP's spinning threads to go to sleep."""


def best_times(runs: Sequence[Callable[[], object]], seconds: float, settle: bool) -> list[float]:
    """Return each contender's shortest time for one call, after about `seconds` of each.

    They take short turns, so that a noisy moment hits all alike. `settle` leaves a pause between
    turns, and is needed when they have thread pools of their own.
    """
    best = [float("inf")] * len(runs)
    # Time short calls in bursts, so that reading the clock does not count.
    bursts = [max(int(50e-6 / min(_time(run, 1), _time(run, 1))), 1) for run in runs]
    turn = TURN_SECONDS * (4 if settle else 1)
    spent, rounds = 0.0, 0
    while rounds < MIN_ROUNDS or spent < seconds * len(runs):
        for i, (run, burst) in enumerate(zip(runs, bursts, strict=True)):
            if settle and len(runs) > 1:
                time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            # The first call warms the caches and wakes the threads; a long one does that itself.
            first = _time(run, 1)
            best[i] = min(best[i], first)
            while first < 10 * turn:
                best[i] = min(best[i], _time(run, burst))
                if time.perf_counter() - start > turn:
                    break
            spent += time.perf_counter() - start
        rounds += 1
    return best


def best_times_after(
    preparations: Sequence[Callable[[], object]],
    runs: Sequence[Callable[[], object]],
    seconds: float,
) -> list[float]:
    """Likewise, but each single call follows its preparation, which is not timed."""
    best, end, rounds = [float("inf")] * len(runs), time.perf_counter() + seconds * len(runs), 0
    while rounds < MIN_ROUNDS or time.perf_counter() < end:
        for i, (prepare, run) in enumerate(zip(preparations, runs, strict=True)):
            prepare()
            best[i] = min(best[i], _time(run, 1))
        rounds += 1
    return best


def _time(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls
