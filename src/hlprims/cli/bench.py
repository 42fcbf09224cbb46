"""Time kernels or a whole model, alone or beside other libraries."""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from hlprims.bundles.loaded_model import BundledModel
from hlprims.bundles.loading import load
from hlprims.cli import models, problems
from hlprims.cli.display import print_table
from hlprims.engine.progress import progress
from hlprims.engine.registry import Primitive
from hlprims.graph.simplify import DTYPES
from hlprims.measure.bench import Timing, bench, bench_sequence
from hlprims.measure.models import Result, race, sample_inputs
from hlprims.measure.peers import Peer, peers_of
from hlprims.measure.timing import best_times
from hlprims.measure.trial import Trial
from hlprims.runtime import cpu
from hlprims.runtime.threads import get_num_threads, set_num_threads

JSON_VERSION = 1
MAX_SEQUENCE = 10_000
CALIBRATED = "int8, calibrated"


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_primitives(parser, _add_flags, _add_model_flags, _add_bundle_flags)


def _add_flags(command: argparse.ArgumentParser, primitive: Primitive) -> None:
    add, peers = command.add_argument, list(peers_of(primitive.name))
    add("--peer", action="append", default=[], choices=peers, help="also time this library")
    add("--seconds", type=float, default=0.2, help="per problem and contender (default: 0.2)")
    add("--sequence", action="store_true", help="time all the problems, with repeats, as one run")
    add("--json", action="store_true", help="print JSON in place of the table")


def _add_model_flags(command: argparse.ArgumentParser) -> None:
    models.add_schedules(command)
    add = command.add_argument
    add("--seconds", type=float, default=1, help="per contender (default: 1)")
    add("--inputs", type=Path, metavar="FILE.npz", help="samples to time and to compare on")
    add("--layers", action="store_true", help="also time each layer")
    add("--json", action="store_true", help="print JSON in place of the table")
    command.set_defaults(run=_run_model)


def _add_bundle_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("folder", type=Path, metavar="DIR", help="what `hlprims compile` made")
    add("--threads", type=int, help="default: one for each usable core")
    add("--seconds", type=float, default=1, help="default: 1")
    command.set_defaults(run=_run_bundle)


def _check_seconds(seconds: float) -> None:
    if not 0 <= seconds <= 3600:
        raise ValueError(f"--seconds must be from 0 to 3600, not {seconds}")


def _run_model(arguments: argparse.Namespace) -> int:
    _check_seconds(arguments.seconds)
    file, is_all = models.File(arguments), arguments.dtype == models.ALL
    given = arguments.inputs or arguments.calibration
    samples = file.samples(given) if given else []
    calibration = file.samples(arguments.calibration) if arguments.calibration else None
    ours = {dtype: file.model(dtype) for dtype in DTYPES} if is_all else {}
    if not is_all:
        name = CALIBRATED if calibration else arguments.dtype
        ours[name] = file.model(arguments.dtype, calibration)
    elif samples:
        ours[CALIBRATED] = file.model("int8", calibration or samples)
    samples = samples or [sample_inputs(next(iter(ours.values())))]
    with models.for_peers(arguments) as path:
        results = race(ours, path, samples, arguments.seconds)
    if arguments.json:
        named: dict[str, object] = {}
        for each in results:
            named[each.engine + f", {each.dtype}" * (each.engine in named)] = each._asdict()
        _print_json(models.WORD, results=named)
        return 0
    for model in ours.values() if arguments.layers else ():
        print(model.report(samples[0]), end="\n\n")
    print(f"{cpu.model()}, {cpu.choose_isa(None)}, {get_num_threads()} thread(s)")
    _print_results(results, is_all)
    if is_all and not given:
        print("The inputs are made up. --inputs gives true errors, and int8 with calibration.")
    elif is_all and not (arguments.inputs and arguments.calibration):
        print("Calibration saw these same samples. --inputs and --calibration may name two files.")
    return 0


def _print_results(results: Sequence[Result], is_all: bool) -> None:
    first, rows = results[0].seconds or 1, []
    for engine, dtype, seconds, difference, failure in results:
        ratio = seconds and (first / seconds if is_all else seconds / first)
        figures = [f"{seconds * 1e3:.3f}", f"{ratio:.2f}x"] if seconds else ["-", "-"]
        remark = failure or ("" if difference is None else f"{difference:.1e}")
        rows.append([engine, dtype, *figures, remark])
    of_types = ">speed over our float32", "error against float32"
    headers = of_types if is_all else (">our speed-up", "difference from ours")
    print_table(["engine", "type", ">ms", *headers], rows)


def _run_bundle(arguments: argparse.Namespace) -> int:
    """This needs no Halide, and so works on any machine that the bundle does."""
    _check_seconds(arguments.seconds)
    if arguments.threads is not None:
        set_num_threads(arguments.threads)
    if not isinstance(model := load(arguments.folder), BundledModel):
        raise ValueError(f"{arguments.folder} holds kernels, and only a model can be timed whole")
    inputs = sample_inputs(model)
    (seconds,) = best_times([lambda: model.run(inputs)], arguments.seconds, False)
    print(f"{cpu.model()}, {get_num_threads()} thread(s)\n{model!r}")
    sizes = ", ".join(f"{name}={'x'.join(map(str, x.shape))}" for name, x in inputs.items())
    print(f"{seconds * 1e3:.3f} ms at {sizes}")
    return 0


def run(arguments: argparse.Namespace) -> int:
    _check_seconds(arguments.seconds)
    cases = problems.read_cases(arguments)
    problems.compile_cases(cases)
    peers = {name: peers_of(arguments.primitive)[name] for name in arguments.peer}
    if arguments.sequence:
        return _run_sequence(cases, peers, arguments)
    timings = [
        bench(Trial(case.recipe), peers, arguments.seconds)
        for case in progress(cases, len(cases), "Timing")
    ]
    if arguments.json:
        results = [
            {"name": case.layer.name, "repeats": case.layer.repeats, **dataclasses.asdict(timing)}
            for case, timing in zip(cases, timings, strict=True)
        ]
        _print_json(arguments.primitive, results=results)
    else:
        _print_report([str(case.layer) for case in cases], timings, list(peers))
        _print_precision(cases, peers)
    return 0


def _run_sequence(
    cases: Sequence[problems.Case], peers: Mapping[str, Peer], arguments: argparse.Namespace
) -> int:
    if (count := sum(case.layer.repeats for case in cases)) > MAX_SEQUENCE:
        raise ValueError(
            f"--sequence takes at most {MAX_SEQUENCE} layers with repeats, not {count}"
        )
    layers = (
        [Trial(case.recipe, seed=seed) for seed in range(case.layer.repeats)]
        for case in progress(cases, len(cases), "Preparing")
    )
    seconds = bench_sequence(layers, peers, arguments.seconds)
    if arguments.json:
        _print_json(arguments.primitive, seconds=seconds)
    else:
        rows = [[k, f"{s * 1e3:.2f}", f"{s / seconds['hlprims']:.2f}x"] for k, s in seconds.items()]
        print_table([f"{count} layers in sequence", ">ms", ">our speed-up"], rows)
        _print_precision(cases, peers)
    return 0


def _print_precision(cases: Sequence[problems.Case], peers: Mapping[str, Peer]) -> None:
    ours = dict.fromkeys(case.recipe.problem.rounded_to or "float32" for case in cases)
    if peers and ours.keys() - {"float32"}:
        print(f"hlprims multiplied in {' or '.join(ours)}, and the peers in float32")


def _print_json(primitive: str, **figures: object) -> None:
    report = {"version": JSON_VERSION, "primitive": primitive, "cpu": cpu.model()}
    print(json.dumps(report | figures, indent=1))


def _print_report(names: Sequence[str], timings: Sequence[Timing], peers: Sequence[str]) -> None:
    computes = any(timing.gflops for timing in timings)
    headers = [
        "name",
        "algorithm",
        ">us",
        *([">GFLOP/s", ">of peak"] if computes else [">GB/s", ">of a copy"]),
    ]
    for peer in peers:
        headers += [f">{peer} us", ">speed-up", "its implementation"]
    rows = []
    for name, timing in zip(names, timings, strict=True):
        row = [name, timing.algorithm, f"{timing.seconds * 1e6:.1f}"]
        if computes:
            share = timing.share_of_peak
            row += [f"{timing.gflops or 0:.1f}", f"{share:.0%}" if share else "-"]
        else:
            row += [f"{timing.gigabytes_per_second:.1f}", f"{timing.share_of_bandwidth:.0%}"]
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
