"""The error of each convolution algorithm against float64, as a share of the largest output.

The last cases are the trained 3x3 filters of ResNet-18, which need the `examples` extra.
"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

import hlprims as hp
from hlprims.engine.registry import PRIMITIVES
from hlprims.measure.trial import relative_error

Case = tuple[str, NDArray[Any], NDArray[Any]]


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for channels, size in [(64, 56), (256, 14), (1024, 14), (1024, 28)]:
        w = rng.uniform(-1, 1, (128, channels, 3, 3))
        for low in (-1, 0):
            x = rng.uniform(low, 1, (4, channels, size, size))
            yield f"{channels} channels, {size}x{size}, inputs from {low} to 1", x, w
    trained = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for stage, size in enumerate((56, 28, 14, 7), 1):
        w = trained[f"layer{stage}.1.conv2.weight"]
        x = np.maximum(rng.standard_normal((4, w.shape[1], size, size)), 0)
        yield f"ResNet-18's layer{stage}.1.conv2, rectified normal inputs", x, w


def errors(x: NDArray[Any], w: NDArray[Any]) -> dict[str, float]:
    x, w = hp.reorder(x.astype(np.float32), "channels_last"), w.astype(np.float32)
    conv = PRIMITIVES["conv"]
    problem = conv.problem(f"mb{len(x)}ic{x.shape[1]}ih{x.shape[2]}oc{len(w)}kh3ph1")
    (exact,) = conv.reference(problem, {"x": x, "w": w})
    return {
        algorithm: relative_error(hp.conv(x, w, padding=1, algorithm=algorithm), exact)
        for algorithm in ("direct", "winograd")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    results = {name: errors(x, w) for name, x, w in cases(np.random.default_rng(0))}
    if as_json:
        print(json.dumps(results))
        return
    for name, error in results.items():
        print(f"{name:56} direct {error['direct']:.1e}  winograd {error['winograd']:.1e}")


if __name__ == "__main__":
    main()
