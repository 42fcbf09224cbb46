"""Compile, check and time ResNet-18: its convolutions for three targets, and then all of it."""

import tempfile
import time
from pathlib import Path

import onnx
import resnet18

import hlprims as hp
import hlprims.onnx
from hlprims.cli.batch_files import Reader
from hlprims.cli.display import print_table
from hlprims.engine import kernels
from hlprims.engine.progress import progress
from hlprims.engine.recipe import Recipe, host_target
from hlprims.engine.registry import PRIMITIVES
from hlprims.measure.bench import bench
from hlprims.measure.models import race
from hlprims.measure.trial import Trial
from hlprims.problems.notation import Layer
from hlprims.runtime import cpu

SHAPES = Path(__file__).parent.parent / "benchmarks/shapes/resnet18.txt"
TARGETS = ("sse41", "avx2", "avx512")


def convolutions() -> None:
    conv = PRIMITIVES["conv"]
    layers = [Layer.parse(line.text) for line in Reader("conv").read(SHAPES)]
    problems = [conv.problem(layer.text, bias=True, post=["relu"]) for layer in layers]
    jobs = {
        isa: [conv.job(p, host_target(isa), constants=conv.weights) for p in problems]
        for isa in dict.fromkeys((*TARGETS, cpu.choose_isa(None)))
    }

    start = time.perf_counter()
    every = [job for of_target in jobs.values() for job in of_target]
    for _ in progress(kernels.compile_all(every), len(every), "Compiling"):
        pass
    print(f"{len(every)} layers compiled or found cached in {time.perf_counter() - start:.1f} s")

    flops = sum(p.flops * layer.repeats for p, layer in zip(problems, layers, strict=True))
    rows = []
    for isa, of_target in jobs.items():
        if isa not in cpu.usable_isas():
            rows.append([isa, "-", "-", "compiled, but not run: this CPU lacks it"])
            continue
        seconds = error = 0.0
        for layer, problem, job in zip(layers, problems, of_target, strict=True):
            trial = Trial(Recipe("conv", problem, isa=isa), job)
            error = max(error, trial.check())
            seconds += layer.repeats * bench(trial, {}, seconds=0.05).seconds
        verdict = f"within {error:.0e} of the reference" if error else "exact"
        rows.append([isa, f"{seconds * 1e3:.1f}", f"{flops / seconds / 1e9:.0f}", verdict])
    print(f"ResNet-18's convolutions with bias and ReLU, on {hp.get_num_threads()} thread(s):")
    print_table(["target", ">ms", ">GFLOP/s", "result"], rows)


def whole_network() -> None:
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(resnet18.untrained(), file.name)
        model = hlprims.onnx.compile(file.name, {"image": (1, 3, 224, 224)})
        results = race(model, file.name, "float32", seconds=1)
    ours, rows = results["hlprims"].seconds, []
    for name, (seconds, difference, failure) in results.items():
        if failure or not (difference or 0) < 1e-4:
            raise SystemExit(f"{name}: {failure or f'its answer is {difference:.0e} from ours'}")
        verdict = "" if difference is None else f"within {difference:.0e} of ours"
        rows.append([name, f"{seconds * 1e3:.1f}", f"{seconds / ours:.2f}x", verdict])
    print("\nThe whole network, from an ONNX file with random weights:")
    print_table(["engine", ">ms", ">our speed-up", "result"], rows)


if __name__ == "__main__":
    convolutions()
    whole_network()
