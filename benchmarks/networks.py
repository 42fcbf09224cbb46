"""Whole networks: inference beside OpenVINO, ONNX Runtime and ncnn, training beside PyTorch."""

import argparse
import copy
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import models
import numpy as np
import torch
from torch import Tensor, nn

import hlprims as hp
import hlprims.torch
from hlprims.cli.display import print_table
from hlprims.measure.peers import engines

NETWORKS = {
    "resnet18": models.resnet18,
    "resnet34": models.resnet34,
    "vgg16": models.vgg16,
    "resnet50": models.resnet50,
    "mobilenet_v2": models.mobilenet_v2,
    "efficientnet_b0": models.efficientnet_b0,
    "unet": models.unet,
    "yolo": models.Yolo,
    "vit": models.Vit,
    "alternating": models.alternating,
}
BACKEND_CASES = {"backend-resnet50": "resnet50", "backend-mobilenet_v2": "mobilenet_v2"}
CASES = (*NETWORKS, *BACKEND_CASES, "training", "compile")
TRAINING_BATCH = 16
SETTLE_SECONDS = 0.1
"""Longer than any contender's threads spin after their work."""
TURN_SECONDS = 0.15

COLD_START = """
import time, torch, models, hlprims.torch
model, x = models.initialised(models.resnet50()).eval(), torch.randn(1, 3, 224, 224)
start = time.perf_counter()
hlprims.torch.optimize(model, (x,))
print(time.perf_counter() - start)
"""

Run = Callable[[], Any]


def export(model: nn.Module, x: Tensor, path: str, free: dict[int, str] | None = None) -> None:
    with warnings.catch_warnings(action="ignore"):
        axes = free and {"x": free}
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def peers(model: nn.Module, x: Tensor, threads: int) -> dict[str, Run]:
    """Both read one ONNX file."""
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        export(model, x, file.name)
        arguments = file.name, {"x": x.numpy()}, threads, "float32"
        return {name: start(*arguments) for name, start in engines.installed().items()}


def ncnn_peer(model: nn.Module, x: Tensor, threads: int) -> Run:
    """Convert the model with pnnx, and run it in float32 with all of ncnn's other defaults."""
    import ncnn
    import pnnx

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        torch.jit.trace(model, x).save(f"{folder}/net.pt")
        shape = ",".join(map(str, x.shape))
        command = [pnnx.EXEC_PATH, "net.pt", f"inputshape=[{shape}]", "fp16=0"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        net.load_param(f"{folder}/net.ncnn.param")
        net.load_model(f"{folder}/net.ncnn.bin")
    image = ncnn.Mat(x[0].numpy()).clone()

    def run() -> Any:
        with net.create_extractor() as extractor:
            extractor.input("in0", image)
            return np.array(extractor.extract("out0")[1])

    return run


def inference(name: str, threads: int) -> dict[str, Run]:
    model, x = models.initialised(NETWORKS[name]()).eval(), torch.randn(1, 3, 224, 224)
    model.requires_grad_(False)
    fast, expected = hlprims.torch.optimize(model, (x,)), model(x)
    runs = {"hlprims": lambda: fast(x)}
    if name == "alternating":  # the question here is how we get on with PyTorch's threads
        model, last = (part.to(memory_format=torch.channels_last) for part in (model, x))
        runs["PyTorch"] = lambda: model(last)
    else:
        runs |= peers(model, x, threads)
        if name != "vit":  # pnnx cannot convert its five axes.
            runs["ncnn"] = ncnn_peer(model, x, threads)
    for contender, run in runs.items():
        check(contender, run(), expected)
    return runs


def backend(name: str) -> dict[str, Run]:
    """What torch.compile pays to see every change to the weights, against `freeze`."""
    model, x = models.initialised(NETWORKS[name]()).eval(), torch.randn(1, 3, 224, 224)
    model.requires_grad_(False)
    runs: dict[str, Run] = {"PyTorch": lambda: model(x)}
    for contender, options in {"hlprims": {}, "frozen": {"freeze": True}}.items():
        compiled = torch.compile(copy.deepcopy(model), backend="hlprims", options=options)
        runs[contender] = functools.partial(compiled, x)
        check(contender, compiled(x), model(x))
    return runs


def training() -> dict[str, Run]:
    """A step of SGD with momentum on ResNet-18, with data and weights channels-last."""
    model = models.initialised(models.resnet18()).to(memory_format=torch.channels_last)
    x = torch.randn(TRAINING_BATCH, 3, 224, 224).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (TRAINING_BATCH,))

    def stepper(model: nn.Module) -> Run:
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

        def step() -> Tensor:
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimiser.step()
            return loss.detach()

        return step

    ours, theirs = stepper(hlprims.torch.convert(copy.deepcopy(model))), stepper(model)
    for _ in range(2):  # the second loss depends on the first gradients
        check("hlprims", ours(), theirs())
    return {"hlprims": ours, "PyTorch": theirs}


def cold_start() -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"HLPRIMS_CACHE_DIR": cache}
        command = [sys.executable, "-c", COLD_START]
        return float(subprocess.check_output(command, env=environment, cwd=sys.path[0]))


def check(contender: str, result: Any, expected: Tensor) -> None:
    error = np.abs(np.asarray(result) - expected.numpy()).max() / expected.abs().max().item()
    if not error <= 1e-4:
        raise SystemExit(f"{contender} is off by {error:.1e} of PyTorch's largest result")


def best_times(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Take turns that are long enough for a contender to warm the caches with its own weights."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(SETTLE_SECONDS)
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                run()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def measure(case: str, threads: int, rounds: int) -> dict[str, Any]:
    if case == "compile":
        return {"case": case, "ms": {"hlprims": cold_start() * 1e3}}
    if case in BACKEND_CASES:
        runs = backend(BACKEND_CASES[case])
    else:
        runs = training() if case == "training" else inference(case, threads)
    return record(case, best_times(runs, rounds))


def record(case: str, times: Mapping[str, float]) -> dict[str, Any]:
    others = min(seconds for name, seconds in times.items() if name not in ("hlprims", "frozen"))
    milliseconds = {name: seconds * 1e3 for name, seconds in times.items()}
    return {
        "case": case,
        "ms": milliseconds,
        "ratio": others / times["hlprims"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)} (default: all)")
    parser.add_argument("--threads", type=int, default=hp.get_num_threads())
    parser.add_argument("--rounds", type=int, default=8, help="turns for each contender")
    parser.add_argument("--json", action="store_true", help="print a list of records")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case {min(unknown)!r}; there are {', '.join(CASES)}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    hp.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)

    records = [measure(case, options.threads, options.rounds) for case in options.cases or CASES]
    if options.json:
        print(json.dumps(records, indent=1))
        return
    names = list(dict.fromkeys(name for record in records for name in record["ms"]))
    rows = [
        [
            record["case"],
            *(f"{record['ms'][name]:.2f}" if name in record["ms"] else "" for name in names),
            f"{record['ratio']:.2f}" if "ratio" in record else "",
        ]
        for record in records
    ]
    print_table(["case", *(f">{name} ms" for name in names), ">fastest other / ours"], rows)


if __name__ == "__main__":
    main()
