"""How each type is loaded, summed and stored."""

import halide as hl

from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor


def halide_type(tensor: Tensor) -> hl.Type:
    """bfloat16 travels as its bits, because Halide's conversion to it loses some NaNs."""
    dtype = tensor.numpy_dtype
    return {"f": hl.Float, "i": hl.Int}.get(dtype.kind, hl.UInt)(8 * dtype.itemsize)


def widened(stored: hl.Expr, dtype: str) -> hl.Expr:
    """Return a stored number as float32. A bfloat16 is stored as its upper 16 bits."""
    return hl.f32(stored) if dtype == "float32" else from_bits(hl.u32(stored) << 16)


def narrowed(value: hl.Expr, dtype: str) -> hl.Expr:
    """Undo `widened`, for a value that needs no rounding."""
    return hl.f32(value) if dtype == "float32" else hl.u16(bits_of(value) >> 16)


def rounded(value: hl.Expr, dtype: str) -> hl.Expr:
    """Round to nearest, and to even in a tie."""
    if dtype == "float32":
        return hl.f32(value)
    # Rounding up would carry out of a NaN with every bit set, so the two minima clear its low half.
    bits = hl.u32(hl.min(hl.i32(hl.min(bits_of(value), ~hl.u32(0xFFFF))), 0x7FFF0000))
    return rounded_sum(from_bits(bits), dtype)


def rounded_sum(value: hl.Expr, dtype: str) -> hl.Expr:
    """The same for arithmetic on widened numbers alone, whose NaNs have a clear low half."""
    if dtype == "float32":
        return hl.f32(value)
    bits = bits_of(value)
    return hl.u16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def term(value: hl.Expr | float, problem: Problem) -> hl.Expr:
    """Return a value in the type of the problem's sums. A long float32 sum outgrows its terms."""
    return hl.f64(value) if problem.has_long_sums else hl.f32(value)


def scaled(value: hl.Expr, factor: float, dtype: hl.Type) -> hl.Expr:
    if dtype.is_float():
        return hl.cast(dtype, value) * hl.cast(dtype, hl.f64(float(factor)))
    # Only unsigned arithmetic is defined to wrap.
    return hl.u32(value) * hl.u32(hl.i32(int(factor)))


def quotient(dividend: hl.Expr, divisor: hl.Expr) -> hl.Expr:
    """Divide with one rounding, where fast math would multiply by a rounded reciprocal."""
    return hl.strict_float(hl.f32(dividend) / hl.f32(divisor))


def as_index(stored: hl.Expr) -> hl.Expr:
    """Return an index in 32 bits. One that is too large stays out of range."""
    return hl.saturating_cast(hl.Int(32), stored + 0)  # Adding 0 makes a Func's element an Expr.


def bits_of(value: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.UInt(32), hl.f32(value))


def from_bits(bits: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Float(32), bits)
