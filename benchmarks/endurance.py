"""Whether time and memory follow the job: at ten times its size, and in a long-running service."""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import hlprims as hp
import hlprims.onnx

Inputs = dict[str, Any]
Record = dict[str, Any]
CLIENTS = 4
HEADER = '<ir_version: 8, opset_import: ["": 17]> net'
LOOP = f"""{HEADER} (float[N, 64] x, int64 count) => (float[K, N, 64] all, int64[3, M] at)
    <bool go = {{1}}> {{
    last, all = Loop(count, go, x) <body = step (int64 i, bool on, float[N, 64] a)
        => (bool more, float[N, 64] b, float[N, 64] item) {{
        more = Identity(on)  s = Add(a, x)  b = Sin(s)  item = Relu(b) }}>
    at = NonZero(all) }}"""


def megabytes(field: str) -> float:
    """Return one of the kernel's figures for this process, such as VmRSS."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def picture(height: int, width: int) -> Inputs:
    return {"x": np.random.default_rng(0).standard_normal((1, 3, height, width), np.float32)}


def sentences(*shape: int) -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 9000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def iterations(count: int, rows: int = 4) -> Inputs:
    x = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
    return {"x": x, "count": np.array(count)}


def saved(text: str, path: Path) -> Path:
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def chain(nodes: int, folder: Path) -> Path:
    layer = "s{0} = Softmax(v{0})  t{0} = Add(s{0}, v{0})  v{1} = Tanh(t{0})"
    body = " ".join(layer.format(i, i + 1) for i in range(nodes // 3))
    signature = f"(float[N, 64] v0) => (float[N, 64] v{nodes // 3})"
    return saved(f"{HEADER} {signature} {{ {body} }}", folder / f"chain{nodes}.onnx")


def files(folder: Path) -> tuple[Path, Path, Path]:
    """Return a U-Net, MiniLM and a loop. The processes that are measured never import PyTorch."""
    import models
    import networks
    import serving
    import torch

    unet, x = models.initialised(networks.NETWORKS["unet"]()).eval(), torch.randn(1, 3, 224, 224)
    networks.export(unet, x, str(folder / "unet.onnx"), serving.FREE_PICTURES)
    minilm = Path(hf_hub_download(serving.MINILM, "onnx/model.onnx"))
    return folder / "unet.onnx", minilm, saved(LOOP, folder / "loop.onnx")


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def costs(path: Path, inputs: Inputs) -> Record:
    hp.set_num_threads(1)
    start = time.perf_counter()
    model = hlprims.onnx.compile(path)
    model.run(inputs)
    ready = time.perf_counter()
    model.run(inputs)
    return {"first": ready - start, "run": time.perf_counter() - ready, "MB": megabytes("VmHWM")}


def growth(folder: Path) -> Iterator[Record]:
    unet, minilm, loop = files(folder)
    rows = {"v0": iterations(0)["x"]}
    for case, *jobs in [
        ("U-Net: sides of 224; 2,240", *((unet, picture(n, n)) for n in (224, 2240))),
        ("MiniLM: 51 tokens; 510", *((minilm, sentences(1, n)) for n in (51, 510))),
        ("MiniLM: 8 sentences of 128; 80", *((minilm, sentences(n, 128)) for n in (8, 80))),
        ("A Loop: 10,000 iterations; 100,000", *((loop, iterations(n)) for n in (10**4, 10**5))),
        ("A chain: 3,000 nodes; 30,000", *((chain(n, folder), rows) for n in (3000, 30_000))),
    ]:
        alone(costs, *jobs[0])  # This fills the kernel cache.
        yield {"case": case, "costs": [alone(costs, *job) for job in jobs]}


def serve(paths: tuple[Path, ...], minutes: int) -> list[Record]:
    runs = [hlprims.onnx.compile(path).run for path in paths]

    def client(end: float, rng: np.random.Generator) -> list[float]:
        times = []
        while time.monotonic() < end:
            requests = (
                partial(picture, *16 * rng.integers(1, 17, 2)),
                partial(sentences, rng.integers(1, 9), rng.integers(1, 129)),
                partial(iterations, rng.integers(2000), rng.integers(1, 33)),
            )
            inputs, start = requests[which := rng.integers(3)](), time.perf_counter()
            runs[which](inputs)
            times.append(time.perf_counter() - start)
        return times

    records, rngs = [], np.random.default_rng(0).spawn(CLIENTS)
    with ThreadPoolExecutor(CLIENTS) as clients:
        for _ in range(minutes):
            times = np.concatenate([*clients.map(partial(client, time.monotonic() + 60), rngs)])
            held = {"MB": megabytes("VmRSS"), "files": len(os.listdir("/proc/self/fd"))}
            records.append({"requests": len(times), "slowest": times.max(), **held})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["growth", "service"])
    parser.add_argument("--minutes", type=int, default=10, help="of the service (default: 10)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.job == "growth":
            records = list(growth(Path(name)))
        else:
            records = alone(serve, files(Path(name)), options.minutes)
    print(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
