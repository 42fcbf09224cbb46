"""Classify a photograph with timm's ResNet-18, running on hlprims.

Needs `pip install ".[examples]"`, and downloads the weights from Hugging Face on its first run.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import hlprims as hp

MODEL = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
BATCH_NORM_EPSILON = 1e-5

Array = NDArray[np.float32]


def load_image(path: Path) -> Array:
    """Return the image's central square at 224x224, as a channels-last batch of one."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.crop((left, top, left + side, top + side))
    pixels = np.asarray(square.resize((224, 224), Image.Resampling.BICUBIC), np.float32)
    return ((pixels / 255 - MEAN) / DEVIATION)[None].transpose(0, 3, 1, 2)


class ResNet18:
    """Each layer becomes a plan the first time that it runs."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = weights
        self.plans: dict[str, hp.Plan] = {}

    def __call__(self, x: Array) -> Array:
        x = self.conv("conv1", "bn1", x, stride=2)
        x = self.plan("pool", lambda: hp.plan(hp.max_pool, x, 3, stride=2, padding=1))(x)
        for stage in range(1, 5):
            x = self.block(f"layer{stage}.0", x, stride=1 if stage == 1 else 2)
            x = self.block(f"layer{stage}.1", x, stride=1)
        features = self.plan("mean", lambda: hp.plan(hp.avg_pool, x, x.shape[2:]))(x)[:, :, 0, 0]
        return self.plan("fc", lambda: self.classifier(features))(features)

    def classifier(self, features: Array) -> hp.Plan:
        w, bias = hp.constant(self.weights["fc.weight"].T), hp.constant(self.weights["fc.bias"])
        return hp.plan(hp.gemm, features, w, post=[hp.post.add(bias)])

    def block(self, name: str, x: Array, stride: int) -> Array:
        y = self.conv(f"{name}.conv1", f"{name}.bn1", x, stride=stride)
        if stride > 1:
            shortcut = (f"{name}.downsample.0", f"{name}.downsample.1")
            x = self.conv(*shortcut, x, stride=stride, relu=False)
        return self.conv(f"{name}.conv2", f"{name}.bn2", y, x)

    def conv(
        self, name: str, norm: str, x: Array, *residual: Array, stride: int = 1, relu: bool = True
    ) -> Array:
        """Convolution, batch norm, the residual and ReLU, in one kernel."""

        def make() -> hp.Plan:
            w, bias = self.folded(name, norm)
            post = [*map(hp.post.add, residual), *[hp.post.relu()] * relu]
            options: dict[str, Any] = {"stride": stride, "padding": w.shape[-1] // 2, "post": post}
            return hp.plan(hp.conv, x, hp.constant(w), hp.constant(bias), **options)

        return self.plan(name, make)(x, *residual)

    def plan(self, name: str, make: Callable[[], hp.Plan]) -> hp.Plan:
        if name not in self.plans:
            self.plans[name] = make()
        return self.plans[name]

    def folded(self, name: str, norm: str) -> tuple[Array, Array]:
        """Return the weights and bias of a convolution followed by batch norm."""
        parts = ("weight", "bias", "running_mean", "running_var")
        gain, shift, mean, variance = (self.weights[f"{norm}.{part}"] for part in parts)
        scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        return self.weights[f"{name}.weight"] * scale[:, None, None, None], shift - mean * scale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sample = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    parser.add_argument("image", nargs="?", type=Path, default=sample)
    try:
        x = load_image(parser.parse_args().image)
    except OSError as error:
        parser.error(f"cannot read the image: {error}")

    network = ResNet18(load_file(hf_hub_download(MODEL, "model.safetensors")))
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        logits = network(x)[0]
        seconds.append(time.perf_counter() - start)

    odds = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"ImageNet class {index:3}  {odds[index] / odds.sum():.2f}")
    print(f"{min(seconds) * 1e3:.1f} ms an image, after {seconds[0]:.1f} s to compile and pack")


if __name__ == "__main__":
    main()
