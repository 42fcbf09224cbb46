"""Write timm's trained ResNet-18 as an ONNX file, and a photograph for it to classify.

Needs `pip install ".[examples]"`, and downloads the weights from Hugging Face on its first run.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

MODEL = "timm/resnet18.a1_in1k"

Weights = Callable[[str, tuple[int, ...]], NDArray[np.float32]]
"""Gives a parameter by its name and its shape."""


def network(weights: Weights) -> onnx.ModelProto:
    """Return a model from "image", which is normalised, to "logits"."""
    nodes, tensors = [], []

    def node(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def parameter(name: str, *shape: int) -> str:
        tensors.append(numpy_helper.from_array(weights(name, shape), name))
        return name

    def conv(
        name: str, norm: str, x: str, inputs: int, outputs: int, side: int, stride: int
    ) -> str:
        w = parameter(f"{name}.weight", outputs, inputs, side, side)
        y = node("Conv", name, x, w, strides=[stride] * 2, pads=[side // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node(
            "BatchNormalization", norm, y, *(parameter(f"{norm}.{p}", outputs) for p in parts)
        )

    x, inputs = node("Relu", "act1", conv("conv1", "bn1", "image", 3, 64, 7, 2)), 64
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, index in np.ndindex(4, 2):
        name, width = f"layer{stage + 1}.{index}", 64 << stage
        y = conv(f"{name}.conv1", f"{name}.bn1", x, inputs, width, 3, width // inputs)
        y = conv(
            f"{name}.conv2", f"{name}.bn2", node("Relu", f"{name}.act1", y), width, width, 3, 1
        )
        if width > inputs:
            x = conv(f"{name}.downsample.0", f"{name}.downsample.1", x, inputs, width, 1, 2)
        x, inputs = node("Relu", f"{name}.act2", node("Add", f"{name}.add", y, x)), width
    x = node("Flatten", "flatten", node("GlobalAveragePool", "global_pool", x))
    node(
        "Gemm", "logits", x, parameter("fc.weight", 1000, 512), parameter("fc.bias", 1000), transB=1
    )

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(nodes, "resnet18", [image], [logits], tensors)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def trained() -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return network(lambda name, _: stored[name])


def untrained() -> onnx.ModelProto:
    """These weights need no download, and keep the signal alive to the last layer."""
    rng = np.random.default_rng(0)

    def drawn(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name.endswith(("bias", "mean")) or len(shape) > 1:
            deviation = np.sqrt(2 / np.prod(shape[1:])) if shape[1:] else 0.1
            return rng.normal(0, deviation, shape).astype(np.float32)
        return rng.uniform(0.5, 1, shape).astype(np.float32)

    return network(drawn)


def main() -> None:
    from matplotlib import cbook
    from PIL import Image

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets resnet18.onnx and photo.ppm")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(trained(), folder / "resnet18.onnx")
    Image.open(cbook.get_sample_data("grace_hopper.jpg")).save(folder / "photo.ppm")


if __name__ == "__main__":
    main()
