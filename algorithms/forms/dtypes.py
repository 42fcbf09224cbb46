"""How each type is loaded, summed and stored."""

from dataclasses import replace
from typing import TypeVar

import halide as hl
import numpy as np

from hlprims.algorithms.base import Inputs, func
from hlprims.algorithms.forms import float16
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.problems.types import BYTES, HALVES, Factors

In = TypeVar("In", bound=Inputs)


def halide_type(tensor: Tensor | str) -> hl.Type:
    """A float of 16 bits travels as its bits, because Halide's conversions lose some NaNs."""
    dtype = np.dtype(tensor) if isinstance(tensor, str) else tensor.numpy_dtype
    kind = "u" if dtype.name in HALVES else dtype.kind
    return {"f": hl.Float, "i": hl.Int}.get(kind, hl.UInt)(8 * dtype.itemsize)


def as_factors(inputs: In, problem: Problem, factors: Factors) -> In:
    """Give the data and the weights of a product the form in which they are multiplied.

    The data loses its zero point, so that padding is 0. Only bytes that stay bytes have no room for
    that. They get the dot product's signedness, and `zero_point` says what the sums must make up.
    Floats that are rounded need their rows for that, and so are left to `row_scales.py`.
    """
    views = dict(inputs.views)
    for tensor in () if problem.rounded_to else problem.factors:
        view, is_data = inputs[tensor.name], tensor is problem.factors[0]
        value = _expression(view[*view.args()])
        if tensor.dtype not in BYTES:
            value = converted(value, factors.dtype)
        elif factors.dtype == "int8":
            if is_data and tensor.dtype != factors.data:
                value = hl.cast(halide_type(factors.data), hl.u8(value) ^ 0x80)
        elif factors.dtype == "float32" and is_data and tensor.has_zero_point:
            # A byte in the low bits of a large float needs no conversion, only a subtraction.
            bits = hl.u32(hl.u8(value)) ^ (0x4B000000 | 0x80 * (tensor.dtype == "int8"))
            zero = from_bits(hl.u32(_zero_as("uint8", tensor, inputs)) | 0x4B000000)
            value = hl.strict_float(from_bits(bits) - zero)
        else:
            value = hl.cast(halide_type(factors.dtype), value)
            value = centred(value, tensor, inputs) if is_data else value
        views[tensor.name] = func(f"{tensor.name}_factor", view.args(), value)
    return replace(inputs, views=views, factors=factors)


def converted(element: hl.Expr, dtype: str) -> hl.Expr:
    """Return an element in a type that holds it exactly."""
    if _expression(element).type() == halide_type("bfloat16") and dtype == "float32":
        return widened(element, "bfloat16")
    return hl.cast(halide_type(dtype), element)


def parameter(inputs: Inputs, tensor: Tensor, which: int, channel: hl.Expr = 0) -> hl.Expr:
    """Return the scale (0) or the zero point (1) of a quantised tensor's channel."""
    quantization = tensor.quantization
    assert quantization
    if quantization.fixed:
        return hl.f32(quantization.fixed[0]) if which == 0 else hl.i32(quantization.fixed[1])
    view = inputs[quantization.names[which]]
    return _expression(view[(channel,) * view.dimensions()])


def centred(value: hl.Expr, tensor: Tensor, inputs: Inputs, channel: hl.Expr = 0) -> hl.Expr:
    """Take the tensor's zero point, if it has one, off a widened element."""
    if not tensor.has_zero_point:
        return value
    zero = parameter(inputs, tensor, 1, channel)
    return value - hl.cast(_expression(value).type(), zero)


def zero_point(data: Tensor, inputs: Inputs) -> hl.Expr:
    """Return the byte that stands for 0 in a dot product."""
    return _zero_as(inputs.factors.data, data, inputs)


def _zero_as(dtype: str, data: Tensor, inputs: Inputs) -> hl.Expr:
    given = hl.i32(parameter(inputs, data, 1)) if data.has_zero_point else hl.i32(0)
    return given + 128 * ((dtype == "uint8") - (data.dtype == "uint8"))


def product(a: hl.Expr, b: hl.Expr, inputs: Inputs, is_long: bool = False) -> hl.Expr:
    """Multiply two factors, in the type of the sums. A long float32 sum outgrows its terms."""
    if inputs.factors.dtype == "bfloat16":
        a, b = (hl.reinterpret(hl.BFloat(16), bits) for bits in (a, b))
    sums = halide_type(inputs.factors.sums)
    exact = hl.cast(sums, a) * hl.cast(sums, b)
    return hl.f64(exact) if is_long else exact


def zero(problem: Problem, inputs: Inputs) -> hl.Expr:
    return hl.cast(halide_type("float64" if problem.has_long_sums else inputs.factors.sums), 0)


def total(accumulated: hl.Expr, inputs: Inputs) -> hl.Expr:
    """Return a finished sum, which a long one leaves float64 for."""
    return hl.cast(halide_type(inputs.factors.sums), accumulated)


def dequantized(total: hl.Expr, problem: Problem, inputs: Inputs, channel: hl.Expr) -> hl.Expr:
    """Return the number that a finished sum stands for. It is an integer if its factors are."""
    data, weights = problem.factors
    if not data.quantization:
        total = _expression(total)
        is_whole = data.dtype in (*BYTES, "int16") and total.type().is_float()
        # Halide merges a plain cast with a later one to unsigned, which loses a negative float.
        return hl.saturating_cast(hl.Int(32), total) if is_whole else total
    scale = parameter(inputs, data, 0) * parameter(inputs, weights, 0, channel)
    return hl.strict_float(hl.f32(total) * scale)


def real(element: hl.Expr, tensor: Tensor, inputs: Inputs) -> hl.Expr:
    """Return the number that an element of a bias or of an operand stands for."""
    if tensor.quantization:
        whole = hl.f32(centred(hl.i32(element), tensor, inputs))
        return hl.strict_float(whole * parameter(inputs, tensor, 0))
    return widened(element, tensor.dtype) if tensor.dtype in HALVES else _expression(element)


def added(value: hl.Expr, bias: hl.Expr, problem: Problem) -> hl.Expr:
    """Add a bias. Integers wrap, and a quantised sum is rounded alike on every target."""
    if not bias.type().is_float():
        return hl.i32(hl.u32(value) + hl.u32(bias))
    return hl.strict_float(value + bias) if problem.factors[0].quantization else value + bias


def stored(value: hl.Expr, tensor: Tensor) -> hl.Expr:
    """Return a result in its tensor's type. One that is quantised is so already."""
    return rounded(value, tensor.dtype) if tensor.dtype in HALVES else value


def widened(stored: hl.Expr, dtype: str) -> hl.Expr:
    """Return a stored number as float32. A bfloat16 is stored as its upper 16 bits."""
    if dtype == "float16":
        return from_bits(float16.widened(stored))
    return from_bits(hl.u32(stored) << 16) if dtype == "bfloat16" else hl.f32(stored)


def narrowed(value: hl.Expr, dtype: str) -> hl.Expr:
    """Undo `widened`, for a value that needs no rounding."""
    if dtype in BYTES:
        return hl.saturating_cast(halide_type(dtype), value)
    return hl.f32(value) if dtype == "float32" else hl.u16(bits_of(value) >> 16)


def rounded(value: hl.Expr, dtype: str) -> hl.Expr:
    """Round to nearest, and to even in a tie."""
    if dtype == "float32":
        return hl.f32(value)
    if dtype == "float16":
        return float16.rounded(hl.f32(value))
    # Rounding up would carry out of a NaN with every bit set.
    quiet = hl.select(hl.is_nan(hl.f32(value)), hl.u32(0x7FC00000), bits_of(value))
    return rounded_sum(from_bits(quiet), dtype)


def rounded_sum(value: hl.Expr, dtype: str) -> hl.Expr:
    """The same for arithmetic on widened numbers alone, whose NaNs have a clear low half."""
    if dtype == "float32":
        return hl.f32(value)
    bits = bits_of(value)
    return hl.u16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def term(value: hl.Expr | float, problem: Problem) -> hl.Expr:
    """Return a value in the type of the problem's sums. A long float32 sum outgrows its terms."""
    return hl.f64(value) if problem.has_long_sums else hl.f32(value)


def scaled(value: hl.Expr, factor: float) -> hl.Expr:
    if factor == 1:
        return value
    if value.type().is_float():
        return value * hl.cast(value.type(), hl.f64(float(factor)))
    # Only unsigned arithmetic is defined to wrap.
    return hl.i32(hl.u32(value) * hl.u32(hl.i32(int(factor))))


def quotient(dividend: hl.Expr, divisor: hl.Expr) -> hl.Expr:
    """Divide with one rounding, where fast math would multiply by a rounded reciprocal."""
    return hl.strict_float(hl.f32(dividend) / hl.f32(divisor))


def as_index(stored: hl.Expr) -> hl.Expr:
    """Return an index in 32 bits. One that is too large stays out of range."""
    return hl.saturating_cast(hl.Int(32), _expression(stored))


def bits_of(value: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.UInt(32), hl.f32(value))


def from_bits(bits: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Float(32), bits)


def _expression(element: hl.Expr) -> hl.Expr:
    """A Func's element is not yet an Expr, and has no type to ask for."""
    return element if isinstance(element, hl.Expr) else hl.Expr(element)
