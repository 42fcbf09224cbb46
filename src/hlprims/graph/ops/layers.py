"""Products and norms."""

from typing import Any

import numpy as np

from hlprims.graph.ir import Link, UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import Conv, Elementwise, Gemm, LayerNorm
from hlprims.graph.ops.arithmetic import binary, cast, unary
from hlprims.graph.ops.nodes import apply, check_folded, data_of
from hlprims.graph.ops.rearranging import reshape, swap
from hlprims.problems.types import BYTES, FLOATS


def matmul(a: Value, b: Value) -> Value:
    """Bytes give int32."""
    if a.dtype not in (*FLOATS, "float64", *BYTES):
        raise UnsupportedError(f"it multiplies floats and bytes, not {a.dtype}")
    product = apply(Gemm(), a, b)
    if a.dtype in ("float32", "float64") and (arrays := data_of([a, b])):
        check_folded(product.shape, [a, b])
        return constant(np.matmul(*arrays))
    return product


def convolve(x: Value, w: Value, bias: Value | None, **options: Any) -> Value:
    """A pointwise layer on maps of one pixel, as in a gate, is a matrix product."""
    result = apply(Conv(**options), x, w, bias)
    if (
        any(v.size != v.shape[0] * v.shape[1] for v in (x, w, result))
        or options["groups"] > 1
        or w.bytes
    ):
        return result
    if np.any(options["padding"]) and not isinstance(options["padding"], str):
        return result
    product = matmul(reshape(x, x.shape[:2]), swap(reshape(w, w.shape[:2])))
    return reshape(binary("add", product, bias) if bias else product, result.shape)


def batch_norm(
    x: Value, weight: Value, bias: Value, mean: Value, variance: Value, eps: float
) -> Value:
    """It is a factor and a term for each channel, which fold into a layer before them."""
    wide = "float64" if data_of([weight, bias, mean, variance]) else x.dtype
    weight, bias, mean, variance = (
        reshape(cast(v, wide), [-1, *[1] * (x.ndim - 2)]) for v in (weight, bias, mean, variance)
    )
    factor = binary("div", weight, unary("sqrt", binary("add", variance, eps)))
    term = binary("sub", bias, binary("mul", mean, factor))
    if wide == x.dtype:
        return binary("add", binary("mul", x, factor), term)
    for name, operand in (("mul", factor), ("add", term)):
        x = apply(Elementwise(), x, chain=[Link(name, (), cast(operand, "float32"))])
    return x


def layer_norm(
    x: Value, weight: Value | None, bias: Value | None, axis: int, eps: float, rms: bool = False
) -> Value:
    """The weight and the bias may broadcast in any way. Constants fold into the kernel's own."""
    y = apply(LayerNorm(axis, eps, rms), x)
    y = binary("mul", y, weight) if weight else y
    return binary("add", y, bias) if bias else y
