"""Compile, check and time ResNet-18: its convolutions on three targets, then the whole."""

import tempfile
import time
from pathlib import Path

import numpy as np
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
from hlprims.measure.models import race, sample_inputs
from hlprims.measure.timing import best_times
from hlprims.measure.trial import Trial
from hlprims.problems.notation import Layer
from hlprims.runtime import cpu

SHAPES = Path(__file__).parent.parent / "benchmarks/shapes/resnet18.txt"
TARGETS = ("sse41", "avx2", "avx512")
TOLERANCES = {"float32": 1e-4, "int16": 2e-3}


def convolutions() -> None:
    conv = PRIMITIVES["conv"]
    layers = [Layer.parse(line.text) for line in Reader("conv").read(SHAPES)]
    problems = [conv.problem(layer.text, bias=True, post=["relu"]) for layer in layers]
    jobs = {
        isa: [conv.job(p, host_target(isa), constants=conv.weights) for p in problems]
        for isa in TARGETS
    }

    start = time.perf_counter()
    every = [job for of_target in jobs.values() for job in of_target]
    for _ in progress(kernels.compile_all(every), len(every), "Compiling"):
        pass
    print(f"{len(every)} layers compiled or found cached in {time.perf_counter() - start:.1f} s")

    flops = sum(p.flops * layer.repeats for p, layer in zip(problems, layers, strict=True))
    trials = {
        isa: [Trial(Recipe("conv", p, isa=isa), job) for p, job in zip(problems, each, strict=True)]
        for isa, each in jobs.items()
        if isa in cpu.usable_isas()
    }
    errors = [max(trial.check() for trial in each) for each in trials.values()]
    # All take turns from start to end, so that a busy moment spoils no one row.
    times = best_times([trial.run for each in trials.values() for trial in each], 0.1, False)
    totals = np.reshape(times, (len(trials), -1)) @ [layer.repeats for layer in layers]
    rows = [
        [isa, f"{seconds * 1e3:.1f}", f"{flops / seconds / 1e9:.0f}", f"within {error:.0e}"]
        for isa, seconds, error in zip(trials, totals, errors, strict=True)
    ]
    rows += [[isa, "-", "-", "not run: this CPU lacks it"] for isa in jobs if isa not in trials]
    print(f"ResNet-18's convolutions with bias and ReLU, on {hp.get_num_threads()} thread(s):")
    print_table(["target", ">ms", ">GFLOP/s", "against NumPy"], rows)


def whole_network() -> None:
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(resnet18.untrained(), file.name)
        shapes = {"image": (1, 3, 224, 224)}
        models = {dtype: hlprims.onnx.compile(file.name, shapes, dtype) for dtype in TOLERANCES}
        results = race(models, file.name, [sample_inputs(models["float32"])], seconds=2)
    rows, slowest = [], max(result.seconds or 0 for result in results)
    for engine, dtype, seconds, difference, failure in results:
        if not seconds or not (difference or 0) < TOLERANCES.get(dtype, np.inf):
            raise SystemExit(f"{engine} in {dtype}: {failure or f'off by {difference:.0e}'}")
        verdict = "" if difference is None else f"within {difference:.0e}"
        rows.append([engine, dtype, f"{seconds * 1e3:.1f}", f"{slowest / seconds:.2f}x", verdict])
    print("\nThe whole network, from an ONNX file with random weights:")
    print_table(["engine", "type", ">ms", ">speed", "against our float32"], rows)


if __name__ == "__main__":
    convolutions()
    whole_network()
