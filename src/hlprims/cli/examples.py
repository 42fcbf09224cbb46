"""The example that ends each `--help`."""

import contextlib

from hlprims.engine.registry import Primitive

COMMANDS = {
    "info": "",
    "verify": "conv mb1ic64ih56oc64kh3ph1 --bias --post relu",
    "bench": "net.onnx --shape x=1x3x224x224 --threads 1",
    "explain": "gemm 128x384:384x1536",
    "tune": "net.onnx --layers 5 --budget 30",
    "build": "kernels.toml -o mynet",
    "compile": "net.onnx --shape x=1..8x3x224x224 -o net",
    "cache": "clear",
}
_PROBLEMS = (
    "mb1ic64oc128ih28kh3ph1",
    "mb1ic64ih56kh3sh2ph1",
    "mb1ic256ih38iw50oh7rois32",
    "mb1ic64ih28oh56",
    "128x384:384x1536",
    "1x64x56x56",
    "1x30522x384:128",
    "g8ic32ih80iw80ow1200",
    "50x1x32",
)
"""Each primitive shows the first of these that it can read."""


def epilog(command: str, words: str) -> str:
    return f"example: {command} {words}".rstrip()


def problem_of(primitive: Primitive) -> str:
    for text in _PROBLEMS:
        with contextlib.suppress(TypeError, ValueError):
            primitive.problem(text)
            return text
    return "PROBLEM"
