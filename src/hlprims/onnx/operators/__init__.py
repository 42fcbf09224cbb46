"""ONNX's operators. Each is a function that builds its result with `graph.ops`."""

from hlprims.onnx.operators import (
    arithmetic,
    attention,
    control,
    early,
    fused,
    fused_attention,
    indexing,
    integer,
    layers,
    low_bit,
    norms,
    qlinear,
    quantized,
    recurrent,
    resize,
    shapes,
)
from hlprims.onnx.operators.table import OPERATORS, operator_of

__all__ = [
    "OPERATORS",
    "arithmetic",
    "attention",
    "control",
    "early",
    "fused",
    "fused_attention",
    "indexing",
    "integer",
    "layers",
    "low_bit",
    "norms",
    "operator_of",
    "qlinear",
    "quantized",
    "recurrent",
    "resize",
    "shapes",
]
