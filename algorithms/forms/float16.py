"""float16, as its bits, to float32 and back: by F16C where the target has it.

Halide's own emulation loses some NaNs. Ours has no denormal float32 on the way, so it is also right
in a kernel that counts those as 0.
"""

import halide as hl

_REBIAS = (127 - 15) << 23
"""The difference of the exponents' biases, in its place in a float32."""
_INFINITY, _LEAST_NORMAL = 0x7C00, 0x400


def widened(bits: hl.Expr) -> hl.Expr:
    """Return the bits of the float32."""
    size, sign = hl.i32(bits) & 0x7FFF, hl.i32(bits) >> 15 << 31
    moved = (size << 13) + hl.select(size < _INFINITY, _REBIAS, 2 * _REBIAS)
    emulated = sign | hl.select(size < _LEAST_NORMAL, _bits(hl.f32(size) * hl.f32(2.0**-24)), moved)
    # The minimum changes nothing, but hides that LLVM takes a conversion to be finite.
    native = hl.min(_bits(hl.f32(hl.reinterpret(hl.Float(16), bits))), 0x7FFFFFFE)
    return _by_target(native, emulated)


def rounded(value: hl.Expr) -> hl.Expr:
    """Round to nearest, and to even in a tie."""
    size, sign = _bits(value) & 0x7FFFFFFF, (_bits(value) >> 16) & 0x8000
    normal = hl.min((size - _REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13, _INFINITY)
    # The last bit of 1/2 is worth one step of the denormals.
    denormal = _bits(hl.strict_float(hl.abs(value) + hl.f32(0.5))) & 0xFFFF
    is_nan, is_denormal = size > 0x7F800000, size < _REBIAS + (_LEAST_NORMAL << 13)
    emulated = hl.u16(sign | hl.select(is_nan, 0x7E00, is_denormal, denormal, normal))
    return _by_target(hl.reinterpret(hl.UInt(16), hl.cast(hl.Float(16), value)), emulated)


def _by_target(native: hl.Expr, emulated: hl.Expr) -> hl.Expr:
    return hl.select(hl.target_has_feature(hl.TargetFeature.F16C), native, emulated)


def _bits(value: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Int(32), value)
