"""Scalar expressions, by their textbook formulas. Right for finite values."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.ops import type_reference as types
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.scalar import COMPARISONS, TRIGONOMETRY, Expression, Op
from hlprims.problems.tensor import Tensor
from hlprims.problems.types import HALVES

Array = NDArray[Any]


def apply(expression: Expression, v: Array, arrays: Mapping[str, Array], result: Tensor) -> Array:
    values = [v]
    for op in expression:
        arguments = [values[i] for i in op.reads]
        if operand := replace(result, name=PREVIOUS_OUT) if op.name == "sum" else op.operand:
            array = types.real(operand, arrays) if operand.quantization else arrays[operand.name]
            arguments.append(
                array.reshape(-1, *[1] * (v.ndim - 2)) if op.name == "prelu" else array
            )
        values.append(evaluate(op, *arguments))
    return np.broadcast_to(values[-1], v.shape)


@np.errstate(all="ignore")
def evaluate(op: Op, *arguments: Array) -> Array:
    """A float keeps the width of the widest argument, unless it is cast."""
    if op.name == "custom":
        raise ValueError("a custom post-op has no NumPy reference")
    first, *others = (a.astype(np.float32) if a.dtype.name in HALVES else a for a in arguments)
    if op.name == "quantize":
        return types.quantized(first, op.numbers[0], op.numbers[1], op.dtype)
    if op.name == "reinterpret":
        is_half = first.itemsize > np.dtype(op.dtype).itemsize
        return (first.astype(np.float16) if is_half else first).view(op.dtype)
    if op.name == "cast":
        wraps = first.dtype.kind == "f" and "int" in op.dtype and op.dtype != "uint64"
        return (first.astype(np.int64) if wraps else first).astype(op.dtype)
    return np.asarray(FUNCTIONS[op.name](first, *others, *op.numbers))


def _sigmoid(v: Array) -> Any:
    return 1 / (1 + np.exp(-v))


def _gelu(v: Array, approximate: float) -> Any:
    if approximate:
        return v / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)))
    return v / 2 * np.vectorize(math.erfc, otypes=[float])(-v / math.sqrt(2))


def _rounded_to_step(v: Array, step: float, least: float, most: float) -> Array:
    steps = np.rint(v.astype(np.float32) / np.float32(step))
    return np.asarray(np.where(np.isnan(steps), 0, steps).clip(least, most) * np.float32(step))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "square", "exp", "log", "log1p")},
    **{name: getattr(np, re.sub("^a", "arc", name)) for name in TRIGONOMETRY},
    **{name: getattr(np, name) for name in ("floor", "ceil", "clip", "add", "mod", "fmod")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "where", *COMPARISONS)},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "elu": lambda v, alpha: np.where(v > 0, v, alpha * np.expm1(v)),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "gelu": _gelu,
    "hardsigmoid": lambda v: np.clip(v / 6 + 0.5, 0, 1),
    "hardswish": lambda v: v * np.clip(v / 6 + 0.5, 0, 1),
    "linear": lambda v, scale, shift: scale * v + shift,
    "load": np.asarray,
    "mish": lambda v: v * np.tanh(np.logaddexp(0, v)),
    "mul": np.multiply,
    "pow": np.power,
    "prelu": lambda v, slopes: np.where(v > 0, v, slopes * v),
    "relu": lambda v, slope: np.where(v > 0, v, slope * v) if slope else np.maximum(v, 0),
    "round": np.rint,
    "round_to_half": lambda v: v.astype(np.float16).astype(v.dtype),
    "round_to_step": _rounded_to_step,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "sigmoid": _sigmoid,
    "softplus": lambda v: np.logaddexp(0, v),
    "sub": np.subtract,
    "sum": lambda v, previous, scale: v + scale * previous,
    "swish": lambda v, beta: v * _sigmoid(beta * v),
}
