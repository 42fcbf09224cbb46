"""Requests of ever new sizes on one thread, beside ONNX Runtime."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import models
import networks
import numpy as np
import onnx_files
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import hlprims as hp
import hlprims.onnx

MINILM = "Xenova/all-MiniLM-L6-v2"
DECODERS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PICTURES = ("resnet18", "mobilenet_v2", "unet", "yolo")
FREE_PICTURES = {0: "n", 2: "h", 3: "w"}
UNCOUNTED, COUNTED = 3, 40
"""Requests. Each is timed once, so a cost of a new size cannot hide behind a repeat."""

FIRST_ANSWER = """
import sys, numpy as np
inputs = dict(np.load(sys.argv[3]))
if sys.argv[1] == "hlprims":
    import hlprims.onnx
    hlprims.set_num_threads(1)
    hlprims.onnx.compile(sys.argv[2]).run(inputs)
else:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(sys.argv[2], options).run(None, inputs)
"""

Inputs = dict[str, Any]
Record = dict[str, Any]
Requests = Callable[[list[Any]], Iterable[Inputs]]
"""It finds the latest answer in the list that it is given."""


def race(case: str, path: str, requests: Requests, tolerance: float = 1e-3) -> Record:
    """The two take each request in turn, and the mean time counts."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    runs = {
        "hlprims": hlprims.onnx.compile(path).run,
        "ONNX Runtime": lambda x: session.run(None, x),
    }
    times, latest = {name: list[float]() for name in runs}, list[Any]()
    for inputs in requests(latest):
        answers = []
        for name, run in runs.items():
            start = time.perf_counter()
            answers.append(run(inputs))
            times[name].append(time.perf_counter() - start)
        ours, latest[:] = answers
        if (
            not (error := np.linalg.norm(ours[0] - latest[0]) / np.linalg.norm(latest[0]))
            < tolerance
        ):
            raise SystemExit(f"{case} is off by {error:.1e}")
    return networks.record(case, {name: float(np.mean(t[UNCOUNTED:])) for name, t in times.items()})


def distinct(*ranges: range, count: int = COUNTED) -> list[tuple[int, ...]]:
    rng, shape = np.random.default_rng(0), [len(each) for each in ranges]
    drawn = np.unravel_index(rng.choice(np.prod(shape), UNCOUNTED + count, replace=False), shape)
    return [
        tuple(each[i] for each, i in zip(ranges, at, strict=True))
        for at in zip(*drawn, strict=True)
    ]


def sentences(folder: str) -> Iterator[Record]:
    def requests(_: list[Any]) -> Iterator[Inputs]:
        for shape in distinct(range(1, 9), range(4, 201)):
            ids, ones = (
                np.random.default_rng(shape).integers(1000, 9000, shape),
                np.ones(shape, int),
            )
            yield {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}

    for kind, file, tolerance in (("", "model", 1e-3), (", dynamic int8", "model_quantized", 0.3)):
        path = hf_hub_download(MINILM, f"onnx/{file}.onnx")
        yield race(f"MiniLM{kind}: 1 to 8 sentences of 4 to 200 tokens", path, requests, tolerance)


def first_answer(folder: str) -> Iterator[Record]:
    def seconds(name: str, path: str, inputs: Inputs) -> float:
        np.savez(f"{folder}/inputs.npz", **inputs)
        command = [sys.executable, "-c", FIRST_ANSWER, name, path, f"{folder}/inputs.npz"]
        start, environment = time.perf_counter(), os.environ | {"HLPRIMS_CACHE_DIR": folder}
        subprocess.run(command, env=environment, check=True)
        return time.perf_counter() - start

    words = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.ones((1, 9), int))
    minilm = hf_hub_download(MINILM, "onnx/model.onnx"), words
    model, x = models.initialised(models.Yolo()).eval(), torch.randn(1, 3, 224, 224)
    networks.export(model, x, path := f"{folder}/net.onnx", FREE_PICTURES)
    yolo = onnx_files.quantized(path, x, folder), {"x": x.numpy()}
    for name, job in (("MiniLM", minilm), ("YOLOv8n, int8", yolo)):
        case = f"{name}: a new process to its first answer, from an empty cache"
        yield {"case": case, "ms": {"hlprims": seconds("hlprims", *job) * 1e3}}
    times = {k: min(seconds(k, *minilm) for _ in range(5)) for k in ("hlprims", "ONNX Runtime")}
    yield networks.record("MiniLM: a new process to its first answer", times)


class WithCache(nn.Module):
    """A decoder whose keys and values are plain inputs and outputs, as exporters write it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> list[Tensor]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys[:, :, :1], values[:, :, :1], layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return [logits[0], *(each for layer in cache.layers for each in (layer.keys, layer.values))]


def export_decoder(name: str, path: str) -> dict[str, Any]:
    """Return an empty cache."""
    model, ids = WithCache(name).eval(), torch.ones(2, 3, dtype=torch.int64)
    with torch.no_grad():
        layers = model.model(ids).past_key_values.layers
    past = {
        f"past{i}": each for i, each in enumerate(t for k in layers for t in (k.keys, k.values))
    }
    tokens = {"ids": ids, "mask": ids.repeat(1, 2), "positions": ids.cumsum(1) + 2}
    axes = {key: {0: "batch", 1: "all" if key == "mask" else "new"} for key in tokens}
    axes |= {key: {0: "batch", 2: "past"} for key in past}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        inputs = tuple((tokens | past).values())
        torch.onnx.export(model, inputs, path, input_names=[*axes], dynamic_axes=axes, dynamo=False)
    return {key: each[:1, :, :0].numpy() for key, each in past.items()}


def decoders(folder: str) -> Iterator[Record]:
    for name in DECODERS:
        empty = export_decoder(name, path := f"{folder}/decoder.onnx")

        def requests(latest: list[Any], past: Inputs = empty) -> Iterator[Inputs]:
            ids, seen = np.arange(100, 132)[None], 0
            for _ in range(UNCOUNTED + 2 * COUNTED):
                positions = np.arange(seen, seen := seen + ids.size)[None]
                yield {"ids": ids, "mask": np.ones((1, seen), int), "positions": positions, **past}
                ids, past = latest[0][:, -1:].argmax(-1), dict(zip(past, latest[1:], strict=True))

        yield race(f"{name}: a token, as the cache grows", path, requests)


def pictures(folder: str) -> Iterator[Record]:
    def requests(_: list[Any]) -> Iterator[Inputs]:
        for size in distinct(*[range(128, 385, 32)] * 2, count=COUNTED // 2):
            yield {"x": np.random.default_rng(size).standard_normal((1, 3, *size), np.float32)}

    for name in PICTURES:
        model, path = models.initialised(networks.NETWORKS[name]()).eval(), f"{folder}/net.onnx"
        networks.export(model, torch.randn(1, 3, 224, 224), path, FREE_PICTURES)
        yield race(f"{name}: sides of 128 to 384", path, requests)


def sound(folder: str) -> Iterator[Record]:
    def requests(_: list[Any]) -> Iterator[Inputs]:
        for (steps,) in distinct(range(9900, 10100), count=COUNTED // 8):
            yield {"x": np.random.default_rng(steps).standard_normal((steps, 1, 64), np.float32)}

    for width in (32, 256):
        path = f"{folder}/lstm.onnx"
        networks.export(nn.LSTM(64, width), torch.randn(5, 1, 64), path, {0: "steps"})
        yield race(f"An LSTM of width {width}: 10,000 steps", path, requests)


def main() -> None:
    jobs = {job.__name__: job for job in (sentences, decoders, pictures, sound, first_answer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of {', '.join(jobs)} (default: all)")
    hp.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        chosen = [jobs[name] for name in parser.parse_args().jobs or jobs]
        print(json.dumps([record for job in chosen for record in job(folder)], indent=1))


if __name__ == "__main__":
    main()
