"""ONNX's operators. Each is a function that builds its result with `graph.ops`."""

from hlprims.onnx.operators import (
    arithmetic,
    attention,
    indexing,
    layers,
    norms,
    quantized,
    recurrent,
    resize,
    shapes,
)
from hlprims.onnx.operators.table import OPERATORS

__all__ = [
    "OPERATORS",
    "arithmetic",
    "attention",
    "indexing",
    "layers",
    "norms",
    "quantized",
    "recurrent",
    "resize",
    "shapes",
]
