"""Times a trial beside its peers, once all of them have given the right result."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from hlprims.measure.peak import peak_flops
from hlprims.measure.peers import Contender, Peer
from hlprims.measure.timing import best_times
from hlprims.measure.trial import Trial
from hlprims.runtime.threads import get_num_threads

PEER_TOLERANCE = {"bfloat16": 2e-2}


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


def bench(trial: Trial, peers: Mapping[str, Peer], seconds: float) -> Timing:
    threads, problem, job = get_num_threads(), trial.problem, trial.job
    dtype = problem.outputs[0].dtype
    trial.check()
    rivals = [(name, c) for name, peer in peers.items() for c in peer(trial, threads)]
    for name, contender in rivals:
        contender.run()
        who = f"{name} ({contender.implementation})"
        trial.compare(contender.results(), PEER_TOLERANCE.get(dtype, 1e-4), who)

    ours, *theirs = _time_all([Contender("", trial.run, dict), *(c for _, c in rivals)], seconds)
    fastest: dict[str, PeerTime] = {}
    for time, (name, contender) in sorted(zip(theirs, rivals, strict=True), key=lambda p: p[0]):
        fastest.setdefault(name, PeerTime(contender.implementation, time, time / ours))

    rate = problem.flops / ours
    has_peak = rate and dtype in ("float32", "float64")
    return Timing(
        *(str(problem), job.algorithm.name, job.target.name, threads, str(job.knobs), ours),
        gflops=rate / 1e9 if rate else None,
        share_of_peak=rate / threads / peak_flops(job.target.name, dtype) if has_peak else None,
        gigabytes_per_second=sum(t.nbytes for t in problem.inputs + problem.outputs) / ours / 1e9,
        peers={name: fastest[name] for name in peers if name in fastest},
    )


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
