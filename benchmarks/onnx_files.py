"""ONNX files on one thread, beside OpenVINO and ONNX Runtime: narrow types, and trained models."""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import models
import networks
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from safetensors.torch import load_file
from torch import Tensor, nn

import hlprims as hp
import hlprims.onnx
from hlprims.measure.peers import engines

NARROWED = ("resnet18", "resnet50", "mobilenet_v2", "unet")
TRAINED = {
    "google/vit-base-patch16-224": (1, 3, 224, 224),
    "facebook/dinov2-small": (1, 3, 224, 224),
    "openai/whisper-tiny": (1, 80, 3000),
}
ROUNDS = 5

START = """
import sys, time, hlprims.onnx
start = time.perf_counter()
model = hlprims.onnx.compile(sys.argv[1])
print(time.perf_counter() - start)
"""


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def race(
    case: str, path: str, inputs: engines.Inputs, dtype: str = "float32", original: str = ""
) -> dict[str, Any]:
    """An error is the norm of the difference from ONNX Runtime's answer to the float32 file."""
    model = hlprims.onnx.compile(path, {name: x.shape for name, x in inputs.items()}, dtype)
    runs = {"hlprims": functools.partial(model.run, inputs)}
    for name, own in engines.contenders(is_narrow=dtype != "float32"):
        label = name if dtype == "float32" else f"{name} in {own}"
        runs[label] = engines.installed()[name](path, inputs, 1, own)
    expected = engines.onnx_runtime(original or path, inputs, 1, "float32")()[0]
    errors = {
        name: float(np.linalg.norm(run()[0] - expected) / np.linalg.norm(expected))
        for name, run in runs.items()
    }
    if not errors["hlprims"] < (1e-4 if dtype == "float32" and not original else 0.3):
        raise SystemExit(f"{case} is off by {errors['hlprims']:.1e}")
    times = networks.best_times(runs, ROUNDS)
    return networks.record(case, times) | {"errors": errors}


def quantized(path: str, x: Tensor, folder: str) -> str:
    """Return the path of what ONNX Runtime's quantiser makes, calibrated on noise like `x`."""
    samples = [{"x": torch.randn_like(x).numpy()} for _ in range(4)]
    quantize(path, samples, small := f"{folder}/int8.onnx")
    return small


def quantize(path: str, samples: Iterable[engines.Inputs], small: str, **options: Any) -> None:
    rest, data = iter(samples), quantization.QuantType.QUInt8
    reader = type("Reader", (), {"get_next": lambda _: next(rest, None)})()
    quantization.quantize_static(
        path, small, reader, per_channel=True, activation_type=data, **options
    )


def narrowed(name: str, folder: str) -> Iterator[dict[str, Any]]:
    model, path = models.initialised(networks.NETWORKS[name]()).eval(), f"{folder}/net.onnx"
    networks.export(model, x := torch.randn(1, 3, 224, 224), path)
    yield race(f"{name}, int8", quantized(path, x, folder), {"x": x.numpy()}, original=path)
    yield race(f"{name}, bfloat16", path, {"x": x.numpy()}, "bfloat16")


def trained(folder: str) -> Iterator[dict[str, Any]]:
    path, rng = f"{folder}/net.onnx", np.random.default_rng(0)
    for name in ("resnet18", "resnet50"):
        model, x = networks.NETWORKS[name]().eval(), torch.randn(1, 3, 224, 224)
        model.load_state_dict(
            load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
        )
        networks.export(model, x, path)
        yield race(f"timm/{name}.a1_in1k", path, {"x": x.numpy()})
    yield from start_up(path, folder)
    for name, shape in TRAINED.items():
        model, x = transformers.AutoModel.from_pretrained(name), torch.randn(shape)
        networks.export(FirstResult(model.encoder if "whisper" in name else model).eval(), x, path)
        yield race(name, path, {"x": x.numpy()})
    name, ones = "Xenova/all-MiniLM-L6-v2", np.ones((1, 128), np.int64)
    words = {
        "input_ids": rng.integers(1000, 9000, ones.shape),
        "attention_mask": ones,
        "token_type_ids": 0 * ones,
    }
    whole, small = (
        hf_hub_download(name, f"onnx/{file}.onnx") for file in ("model", "model_quantized")
    )
    yield race(name, whole, words)
    yield race(f"{name}, dynamic int8", small, words, original=whole)


def start_up(path: str, folder: str) -> Iterator[dict[str, Any]]:
    for state in ("empty", "warm"):
        command = ["env", f"HLPRIMS_CACHE_DIR={folder}/cache", sys.executable, "-c", START, path]
        seconds = float(subprocess.check_output(command))
        yield {"case": f"`compile` on ResNet-50, {state} cache", "ms": {"hlprims": seconds * 1e3}}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    hp.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        records = [record for name in NARROWED for record in narrowed(name, folder)]
        print(json.dumps([*records, *trained(folder)], indent=1))


if __name__ == "__main__":
    main()
