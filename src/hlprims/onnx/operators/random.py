"""The operators that draw random numbers."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from hlprims.graph import ops, random
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary
from hlprims.onnx.files import type_name
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import OPERATORS, Fixed, operator

FLOAT, INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


@operator("RandomUniform")
def _uniform(
    *,
    shape: Sequence[int],
    dtype: int = FLOAT,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    return _drawn(random.uniform, shape, dtype, high - low, low, seed)


@operator("RandomNormal")
def _normal(
    *,
    shape: Sequence[int],
    dtype: int = FLOAT,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    return _drawn(random.normal, shape, dtype, scale, mean, seed)


@operator("RandomUniformLike")
def _uniform_like(
    x: Value, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float | None = None
) -> Value:
    return _drawn(random.uniform, x.shape, dtype or _code(x), high - low, low, seed)


@operator("RandomNormalLike")
def _normal_like(
    x: Value, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Value:
    return _drawn(random.normal, x.shape, dtype or _code(x), scale, mean, seed)


@operator("Bernoulli")
def _bernoulli(p: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    return _cast(_happens(p, p.shape, seed), dtype or _code(p))


@operator("Dropout")
def _dropout(
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Fixed = False,
    *,
    seed: int | None = None,
) -> list[Value]:
    if not training_mode:
        return [x, ops.expand(constant(True), x.shape)]
    share = ops.reshape(ratio, ()) if isinstance(ratio, Value) else constant(0.5, x.dtype)
    is_kept = ops.logical_not(_happens(share, x.shape, seed))
    scaled = binary("div", x, ops.cast(binary("sub", 1, share), x.dtype))
    return [binary("mul", scaled, ops.cast(is_kept, x.dtype)), is_kept]


@operator("Multinomial")
def _multinomial(
    logits: Value, *, dtype: int = INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    """Each sample is a binary search in the running sums of its row's probabilities."""
    if logits.ndim != 2 or logits.shape[1] < 1:
        raise ValueError(f"it takes a row of classes for each item, and not shape {logits.shape}")
    (batch, classes), logits = logits.shape, ops.cast(logits, "float64")
    weights = unary("exp", binary("sub", logits, ops.reduce(logits, "max", [1], True)))
    sums = ops.accumulate(weights, "add", 1)
    shares = random.uniform(random.key_of(seed), (batch, sample_size), "float64")
    sought = binary("mul", shares, ops.cut(sums, 1, slice(-1, None)))
    firsts = ops.reshape(ops.arange(batch, 0, classes), [batch, 1])
    lasts, found = binary("add", firsts, classes - 1), ops.expand(firsts, shares.shape)
    for power in reversed(range(ops.doublings(classes))):
        probed = binary("minimum", binary("add", found, (1 << power) - 1), lasts)
        is_past = binary("less_equal", ops.take(ops.reshape(sums, [sums.size]), probed, 0), sought)
        found = ops.where(is_past, binary("add", probed, 1), found)
    return _cast(binary("sub", binary("minimum", found, lasts), firsts), dtype)


def _drawn(
    draw: Callable[[Value, Sequence[int], str], Value],
    shape: Sequence[int],
    code: int,
    scale: float,
    shift: float,
    seed: float | None,
) -> Value:
    if "float" not in (dtype := type_name(code)):
        raise ValueError(f"it draws floats, and not {dtype}")
    return _cast(
        unary("linear", draw(random.key_of(seed), shape, _wide(dtype)), scale, shift), code
    )


def _happens(chance: Value, shape: Sequence[int], seed: float | None) -> Value:
    dtype = _wide(chance.dtype)
    return binary(
        "less", random.uniform(random.key_of(seed), shape, dtype), ops.cast(chance, dtype)
    )


def _wide(dtype: str) -> str:
    return dtype if dtype == "float64" else "float32"


def _code(x: Value) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))


def _cast(x: Value, code: int) -> Value:
    return OPERATORS["Cast"]([x], {"to": code})[0]
