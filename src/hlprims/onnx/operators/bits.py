"""Operators on the bits of numbers."""

import functools

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary, cast
from hlprims.onnx.files import type_name
from hlprims.onnx.operators.table import Known, ints, operator
from hlprims.problems import guards
from hlprims.problems.checks import axis_of, one_of, whole
from hlprims.problems.scalar import STORED_DTYPES
from hlprims.problems.tensor import ceil_div

_WORDS = ("uint8", "uint32")


def _bitwise(function: str, a: Value, b: Value) -> Value:
    return binary(function, a, b)


for _name in ("And", "Or", "Xor"):
    operator(f"Bitwise{_name}")(functools.partial(_bitwise, _name.lower()))


@operator("BitwiseNot")
def _bitwise_not(x: Value) -> Value:
    return binary("xor", x, constant(~np.zeros((), x.dtype)))


@operator("BitShift")
def _bit_shift(x: Value, places: Value, *, direction: str) -> Value:
    return binary(f"shift_{one_of('direction', direction, ('LEFT', 'RIGHT')).lower()}", x, places)


@operator("BitCast")
def _bit_cast(x: Value, *, to: int) -> Value:
    dtype = one_of("to", type_name(to), STORED_DTYPES)
    size, own = (np.dtype(each).itemsize for each in (dtype, x.dtype))
    if size != own and (x.dtype, size) != ("float32", 2):  # which may hold a float16
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    if size == 1:
        return cast(x, dtype)
    if x.dtype == "bfloat16":  # It is the upper half of the float32 that a kernel has it in.
        bits = ops.pointwise("reinterpret", cast(x, "float32"), to="uint32")
        x = cast(binary("shift_right", bits, 16), "uint16")
    y = ops.pointwise("reinterpret", x, to=dtype)
    return cast(y, "float32") if dtype == "float16" else y


@operator("Pack")
def _pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int = 0,
    group_size: int = 0,
    output_type: int = 2,
    radix: int = 0,
) -> Value:
    (radix, group, width), axis = _grouping(bits, radix, group_size), axis_of(axis, x.ndim)
    word = one_of("output_type", type_name(output_type), _WORDS)
    stream = _digits(_numbers(ops.swap(x, axis, -1), radix, group), 2, width)
    return ops.swap(cast(_numbers(stream, 2, np.iinfo(word).bits), word), axis, -1)


@operator("Unpack")
def _unpack(
    x: Value, count: Known, *, axis: int = -1, bits: int = 0, group_size: int = 0, radix: int = 0
) -> Value:
    (radix, group, width), axis = _grouping(bits, radix, group_size), axis_of(axis, x.ndim)
    (codes,), word = ints(count), np.iinfo(one_of("its type", x.dtype, _WORDS)).bits
    used = ceil_div(codes, group) * width
    if codes < 0 or not guards.agree([ceil_div(used, word)], [x.shape[axis]]):
        raise ValueError(f"{x.shape[axis]} words do not hold just {codes} codes")
    stream = ops.cut(_digits(ops.swap(x, axis, -1), 2, word), -1, slice(used))
    y = ops.cut(_digits(_numbers(stream, 2, width), radix, group), -1, slice(codes))
    return ops.swap(y, axis, -1)


def _grouping(bits: int, radix: int, group: int) -> tuple[int, int, int]:
    """Return the radix, the codes of a group, and its bits."""
    if bits and (radix or group):
        raise ValueError("it has both bits and a radix")
    radix = 1 << whole("bits", bits, 1, 8) if bits else whole("radix", radix, 2, 256)
    group = 1 if bits else whole("group_size", group, 1, 62)
    if radix**group >= 2**63:
        raise ValueError(f"{group} codes of radix {radix} do not fit in int64")
    return radix, group, (radix**group - 1).bit_length()


def _digits(x: Value, radix: int, count: int) -> Value:
    """Return so many digits of each number of a row as bytes, the lowest first."""
    quotients = binary("div", ops.unsqueeze(x, [-1]), constant(radix ** np.arange(count), x.dtype))
    digits = cast(quotients if radix == 256 else binary("mod", quotients, radix), "uint8")
    return ops.reshape(digits, (*x.shape[:-1], x.shape[-1] * count))


def _numbers(digits: Value, radix: int, count: int) -> Value:
    """Undo `_digits`. The last number of a row may lack some."""
    (*rows, size), dtype = digits.shape, np.min_scalar_type(radix**count - 1).name
    length = ceil_div(size, count)
    padded = ops.pad(digits, [*[(0, 0)] * len(rows), (0, length * count - size)])
    groups = cast(ops.reshape(padded, (*rows, length, count)), dtype)
    terms = binary("mul", groups, constant(radix ** np.arange(count), dtype))
    return ops.reduce(terms, "sum", [-1], False)
