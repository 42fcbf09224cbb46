"""Times a trial beside its peers, once all of them have given the right result."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hlprims.measure.peak import bandwidth, peak_flops
from hlprims.measure.peers import Contender, Peer
from hlprims.measure.timing import best_times
from hlprims.measure.trial import Trial
from hlprims.problems.types import BYTES
from hlprims.runtime.threads import get_num_threads

PEER_TOLERANCE = {"bfloat16": 2e-2, "uint8": 2e-2, "int8": 2e-2}


@dataclass(frozen=True)
class PeerTime:
    implementation: str
    seconds: float
    speedup: float
    """The peer's time over ours."""


@dataclass(frozen=True)
class Timing:
    problem: str
    algorithm: str
    isa: str
    threads: int
    schedule: str
    seconds: float
    gflops: float | None
    """Counted as the textbook method's, whatever the algorithm."""
    share_of_peak: float | None
    gigabytes_per_second: float
    """Each input and output, counted once."""
    peers: dict[str, PeerTime]
    """Each at its fastest. One with no optimised code for the problem is left out."""
    share_of_bandwidth: float | None = None
    """Where moving data is the cost: our speed over that of a copy that touches as many bytes."""


def bench(trial: Trial, peers: Mapping[str, Peer], seconds: float) -> Timing:
    threads, problem, job = get_num_threads(), trial.problem, trial.job
    dtype, rivals = problem.inputs[0].dtype, _checked_rivals(trial, peers)
    ours, *theirs = _time_all([Contender("", trial.run, dict), *(c for _, c in rivals)], seconds)
    fastest: dict[str, PeerTime] = {}
    for time, (name, contender) in sorted(zip(theirs, rivals, strict=True), key=lambda p: p[0]):
        fastest.setdefault(name, PeerTime(contender.implementation, time, time / ours))

    rate = problem.flops / ours
    moved = sum(
        math.prod(t.extents) * t.numpy_dtype.itemsize for t in problem.inputs + problem.outputs
    )
    has_peak = rate and dtype in ("float32", "float64")
    return Timing(
        *(str(problem), job.algorithm, job.target.name, threads, str(job.knobs), ours),
        gflops=rate / 1e9 if rate else None,
        share_of_peak=rate / threads / peak_flops(job.target.name, dtype) if has_peak else None,
        gigabytes_per_second=moved / ours / 1e9,
        peers={name: fastest[name] for name in peers if name in fastest},
        share_of_bandwidth=None if rate else moved / ours / bandwidth(job.target.name, moved),
    )


def bench_sequence(
    layers: Iterable[Sequence[Trial]], peers: Mapping[str, Peer], seconds: float
) -> dict[str, float]:
    """Time all the layers as one run, so that each finds the caches as the others left them.

    A layer is a trial for each of its repeats, with arrays of its own. A peer runs each layer in
    the way that is fastest for it alone. Return the seconds by peer, and ours under "hlprims".
    """
    runs: dict[str, list[Callable[[], object]]] = {name: [] for name in ("hlprims", *peers)}
    held = []  # a contender's memory lives as long as it does
    for first, *repeats in layers:
        runs["hlprims"] += [trial.run for trial in (first, *repeats)]
        for name, peer in peers.items():
            ways = [contender for _, contender in _checked_rivals(first, {name: peer})]
            if not ways:
                raise ValueError(f"{name} has no optimised code for {first.problem}")
            times = _time_all(ways, 0)
            best = times.index(min(times))
            chosen = [ways[best], *(peer(trial, get_num_threads())[best] for trial in repeats)]
            held += chosen
            runs[name] += [contender.run for contender in chosen]
        first.check()
    wholes = [functools.partial(_run_all, calls) for calls in runs.values()]
    return dict(zip(runs, best_times(wholes, seconds, get_num_threads() > 1), strict=True))


def _run_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _checked_rivals(trial: Trial, peers: Mapping[str, Peer]) -> list[tuple[str, Contender]]:
    trial.check()
    if peers:
        _suit_peers(trial)
    allowed = PEER_TOLERANCE.get(trial.problem.outputs[0].dtype, 5e-4)
    rivals = [(name, c) for name, peer in peers.items() for c in peer(trial, get_num_threads())]
    for name, contender in rivals:
        contender.run()
        trial.compare(contender.results(), allowed, f"{name} ({contender.implementation})")
    return rivals


def _suit_peers(trial: Trial) -> None:
    """Give bytes the values on which a peer is both right and fastest. Ours take the same time.

    Without VNNI a peer's sums saturate unless the weights have 7 bits, and a zero point slows it.
    """
    factors, arrays = trial.problem.factors, dict(trial.arrays)
    if factors and factors[0].dtype in BYTES:
        data, weights = factors
        arrays[weights.name] = arrays[weights.name].clip(-64, 63)
        arrays |= {t.name: np.zeros(t.shape, t.dtype) for t in data.parameters[1:]}
        trial.take(arrays)


def _time_all(contenders: list[Contender], seconds: float) -> list[float]:
    """Time by the clock, except for a contender that keeps its own counter."""
    counted: dict[int, float] = {}

    def counting(index: int, contender: Contender) -> None:
        assert contender.seconds
        contender.run()
        counted[index] = min(counted.get(index, float("inf")), contender.seconds())

    runs = [
        functools.partial(counting, i, c) if c.seconds else c.run for i, c in enumerate(contenders)
    ]
    clocked = best_times(runs, seconds, settle=get_num_threads() > 1)
    return [counted.get(i, time) for i, time in enumerate(clocked)]
