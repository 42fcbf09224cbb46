"""Time kernels, alone or beside other libraries."""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Sequence

from hlprims.cli import problems
from hlprims.cli.display import print_table, progress
from hlprims.measure.bench import Timing, bench
from hlprims.measure.peers import peers_of
from hlprims.measure.trial import Trial
from hlprims.registry.primitive import Primitive
from hlprims.runtime import cpu

JSON_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_primitives(parser, _add_flags)


def _add_flags(command: argparse.ArgumentParser, primitive: Primitive) -> None:
    add, peers = command.add_argument, list(peers_of(primitive.name))
    add("--peer", action="append", default=[], choices=peers, help="also time this library")
    add("--seconds", type=float, default=0.2, help="per problem and contender (default: 0.2)")
    add("--json", action="store_true", help="print JSON in place of the table")
    command.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.seconds <= 3600:
        raise ValueError(f"--seconds must be from 0 to 3600, not {arguments.seconds}")
    cases = problems.read_cases(arguments)
    problems.compile_cases(cases)
    peers = {name: peers_of(arguments.primitive)[name] for name in arguments.peer}
    timings = [
        bench(Trial(case.recipe), peers, arguments.seconds)
        for case in progress(cases, len(cases), "Timing")
    ]
    if arguments.json:
        results = [
            {"name": case.layer.name, "repeats": case.layer.repeats, **dataclasses.asdict(timing)}
            for case, timing in zip(cases, timings, strict=True)
        ]
        report = {"version": JSON_VERSION, "primitive": arguments.primitive, "cpu": cpu.model()}
        print(json.dumps(report | {"results": results}, indent=1))
    else:
        _print_report([case.layer.name for case in cases], timings, list(peers))
    return 0


def _print_report(names: Sequence[str], timings: Sequence[Timing], peers: Sequence[str]) -> None:
    computes = any(timing.gflops for timing in timings)
    headers = ["name", "algorithm", ">µs", *([">GFLOP/s", ">of peak"] if computes else [">GB/s"])]
    for peer in peers:
        headers += [f">{peer} µs", ">speed-up", "its implementation"]
    rows = []
    for name, timing in zip(names, timings, strict=True):
        row = [name, timing.algorithm, f"{timing.seconds * 1e6:.1f}"]
        if computes:
            share = timing.share_of_peak
            row += [f"{timing.gflops or 0:.1f}", f"{share:.0%}" if share else "-"]
        else:
            row.append(f"{timing.gigabytes_per_second:.1f}")
        for time in map(timing.peers.get, peers):
            cells = time and [
                f"{time.seconds * 1e6:.1f}",
                f"{time.speedup:.2f}x",
                time.implementation,
            ]
            row += cells or ["-", "-", "none that is optimised"]
        rows.append(row)

    print(f"{cpu.model()}, {timings[0].isa}, {timings[0].threads} thread(s)")
    print_table(headers, rows)
    for peer in peers:
        if speedups := [t.peers[peer].speedup for t in timings if peer in t.peers]:
            mean = statistics.geometric_mean(speedups)
            print(f"against {peer}: geometric mean {mean:.2f}x, least {min(speedups):.2f}x")
