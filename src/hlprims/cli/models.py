"""The arguments that name an ONNX file and its shapes, which several commands share."""

import argparse
import re
from pathlib import Path

from hlprims.graph.model import Model
from hlprims.graph.named import Named, with_shapes
from hlprims.graph.simplify import DTYPES
from hlprims.runtime.threads import set_num_threads

WORD = "onnx"
"""It stands in a primitive's place, and may be left out before a file that ends in .onnx."""


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, metavar="FILE.onnx")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="fix an input whose sizes the file leaves free",
    )
    add("--dtype", choices=DTYPES, default="float32", help="that of a float model's products")
    add("--algorithm", choices=["auto", "direct", "winograd"], default="auto")


def read(arguments: argparse.Namespace) -> Model:
    """Return the model, with all its shapes fixed."""
    try:
        from hlprims.onnx.source import OnnxSource
    except ModuleNotFoundError as error:
        raise RuntimeError(str(error)) from None
    if getattr(arguments, "threads", None) is not None:
        set_num_threads(arguments.threads)
    shapes = dict(map(_shape, arguments.shape))
    source = OnnxSource(arguments.file)
    if free := [each for each in with_shapes(source.inputs, shapes) if not each.is_fixed()]:
        flags = " ".join(map(_flag, free))
        raise ValueError(f"the file leaves some sizes free; give each N in: {flags}")
    return Model(source, shapes, arguments.dtype, arguments.algorithm, is_eager=False)


def _flag(free: Named) -> str:
    sizes = (str(size) if isinstance(size, int) else "N" for size in free.shape or "NN")
    return f"--shape {free.name}={'x'.join(sizes)}"


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (found := re.fullmatch(r"(.+)=([0-9]{1,10}([xX,][0-9]{1,10})*)?", text)):
        raise ValueError(f"--shape takes a name and sizes, such as x=1x3x224x224, not {text!r}")
    return found[1], tuple(map(int, re.findall("[0-9]+", found[2] or "")))
