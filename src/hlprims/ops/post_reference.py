"""Post-ops, by their textbook formulas. Right for finite values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.ops import type_reference as types
from hlprims.problems.post import PREVIOUS_OUT, Chain, PostOp
from hlprims.problems.tensor import Tensor

Array = NDArray[Any]


def apply(chain: Chain, v: Array, arrays: Mapping[str, Array], result: Tensor) -> Array:
    with np.errstate(all="ignore"):
        for op in chain:
            if op.name == "custom":
                raise ValueError("a custom post-op has no NumPy reference")
            if op.name == "quantize":
                return types.quantized(v, op.numbers[0], op.numbers[1], op.dtype)
            others = [types.real(op.operand, arrays)] if op.operand else []
            if op.name == "sum":
                others = [types.real(replace(result, name=PREVIOUS_OUT), arrays)]
            elif op.name == "prelu":
                others = [others[0].reshape(-1, *[1] * (v.ndim - 2))]
            v = evaluate(op, v, *others)
    return v


@np.errstate(all="ignore")
def evaluate(op: PostOp, v: Array, *operands: Array) -> Array:
    return np.asarray(_FORMULAS[op.name](v, *operands, *op.numbers))


def _sigmoid(v: Array) -> Any:
    return 1 / (1 + np.exp(-v))


def _gelu(v: Array, approximate: float) -> Any:
    if approximate:
        return v / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)))
    return v / 2 * np.vectorize(math.erfc, otypes=[float])(-v / math.sqrt(2))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "clip": np.clip,
    "div": np.divide,
    "elu": lambda v, alpha: np.where(v > 0, v, alpha * np.expm1(v)),
    "exp": np.exp,
    "gelu": _gelu,
    "hardsigmoid": lambda v: np.clip(v / 6 + 0.5, 0, 1),
    "hardswish": lambda v: v * np.clip(v / 6 + 0.5, 0, 1),
    "linear": lambda v, scale, shift: scale * v + shift,
    "log": np.log,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mish": lambda v: v * np.tanh(np.logaddexp(0, v)),
    "mul": np.multiply,
    "pow": np.power,
    "prelu": lambda v, slopes: np.where(v > 0, v, slopes * v),
    "relu": lambda v, slope: np.where(v > 0, v, slope * v),
    "round": np.rint,
    "sigmoid": _sigmoid,
    "softplus": lambda v: np.logaddexp(0, v),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "sum": lambda v, previous, scale: v + scale * previous,
    "swish": lambda v, beta: v * _sigmoid(beta * v),
    "tanh": np.tanh,
}
