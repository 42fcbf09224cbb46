"""Products and norms."""

import functools
import itertools
from typing import Any

import numpy as np

from hlprims.graph.ir import Link, UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import Conv, Elementwise, Gemm, LayerNorm
from hlprims.graph.ops.arithmetic import binary, cast, pointwise
from hlprims.graph.ops.nodes import apply, check_folded, data_of
from hlprims.graph.ops.rearranging import reshape, swap
from hlprims.problems.types import BYTES, FLOATS

DIGIT_BITS = 16
MAX_EXACT_TERMS = 1 << 53 - 2 * DIGIT_BITS


def matmul(a: Value, b: Value) -> Value:
    """Bytes give int32."""
    if a.dtype == b.dtype and "int" in a.dtype and a.dtype not in BYTES:
        return _integer_product(a, b)
    if a.dtype not in (*FLOATS, "float64", *BYTES):
        raise UnsupportedError(f"it multiplies numbers of one type, not {a.dtype} by {b.dtype}")
    product = apply(Gemm(), a, b)
    if a.dtype in ("float32", "float64") and (arrays := data_of([a, b])):
        check_folded(product.shape, [a, b])
        return constant(np.matmul(*arrays))
    return product


def _integer_product(a: Value, b: Value) -> Value:
    """Long multiplication, with digits whose products add up exactly in float64. It wraps."""
    if any(terms > MAX_EXACT_TERMS for terms in a.shape[-1:]):
        raise UnsupportedError(f"a product of {a.dtype} may have {MAX_EXACT_TERMS} terms")
    places = range(0, np.iinfo(a.dtype).bits, DIGIT_BITS)

    def digits(x: Value) -> dict[int, Value]:
        shifted = {place: binary("shift_right", cast(x, "int64"), place) for place in places}
        mask = (1 << DIGIT_BITS) - 1
        return {place: cast(binary("and", v, mask), "float64") for place, v in shifted.items()}

    terms = (
        binary("shift_left", cast(matmul(x, y), "int64"), i + j)
        for (i, x), (j, y) in itertools.product(digits(a).items(), digits(b).items())
        if i + j in places
    )
    return cast(functools.reduce(functools.partial(binary, "add"), terms), a.dtype)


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
    factor = binary("div", weight, pointwise("sqrt", binary("add", variance, eps)))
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
