"""The types that a sum of products may have, and the rules for quantised numbers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.checks import one_of
from hlprims.problems.tensor import Quantization, Tensor

BYTES = ("uint8", "int8")
FLOATS = ("float32", "bfloat16")
HALVES = ("bfloat16", "float16")
"""They are stored in 16 bits, and computed in float32."""
MAX_QUANTIZED_TERMS = (2**31 - 1) // 255**2
"""So many products of bytes fit 32 bits, whatever their zero points."""
SCALES = ("channel", "tensor", "asymmetric")
"""Weights have a scale for each output channel, one in all, or the first with zero points too."""
PRECISIONS = ("float32", "int16", "int8")
"""The types in which float32 factors may be multiplied. Integers have a scale for each row."""
LEAST_ROUNDED = 16
"""With fewer terms in a row, or fewer results that use it, rounding it costs more than it saves."""


class Factors(NamedTuple):
    """A form in which a kernel multiplies numbers."""

    dtype: str
    pack: int
    """The products that one instruction adds into a lane. A pack is as wide as its sum."""
    sums: str
    byte_data: str = "uint8"
    """For bytes, the type of the data. The weights are signed."""

    @property
    def data(self) -> str:
        return self.byte_data if self.dtype == "int8" else self.dtype


FACTORS = {
    factors.dtype: factors
    for factors in (
        Factors("float64", 1, "float64"),
        Factors("float32", 1, "float32"),
        Factors("bfloat16", 2, "float32"),
        Factors("int32", 1, "int32"),
        Factors("int16", 2, "int32"),
        Factors("int8", 4, "int32"),
    )
}


def has_offsets(data: Tensor, factors: Factors) -> bool:
    """Whether the data keeps a zero point as it is multiplied, which the sums must make up for."""
    is_shifted = (data.dtype == "uint8") != (factors.data == "uint8")
    return factors.dtype == "int8" and (data.has_zero_point or is_shifted)


def precision_for(
    data: Tensor, precision: object, allowed: Sequence[str], sides: Sequence[int]
) -> str:
    """Return the precision that is asked for, or float32 if the weights' sides are too short."""
    name = one_of("precision", precision, allowed)
    if name != "float32" and data.type_name != "float32":
        raise TypeError(f"precision={name!r} is for float32, but {data.name} is {data.type_name}")
    return name if name != "float32" and min(sides) >= LEAST_ROUNDED else "float32"


def weight_type(data: str) -> str:
    return "int8" if data in BYTES else data


def result_type(data: Tensor) -> str:
    """Return the type of a product before any `quantize` post-op."""
    if data.quantization:
        return "float32"
    return "int32" if data.dtype in (*BYTES, "int16") else data.dtype


def check_factors(data: Tensor, weights: Tensor, terms: int) -> None:
    """Refuse mixed types, and a quantised sum that 32 bits might not hold."""
    is_alike = bool(data.quantization) == bool(weights.quantization)
    if not (is_alike and (data.quantization or weights.dtype == weight_type(data.dtype))):
        wanted = weight_type(data.dtype)
        cast = f"cast it with .astype({cast_name(wanted)})"
        raise TypeError(
            f"the types are mixed: {data.name} is {data.type_name}, so {weights.name} must be "
            f"{'Quantized' if data.quantization else wanted}, but it is {weights.type_name}; "
            + (cast if is_alike else "hp.quantize makes a Quantized, and np.asarray undoes it")
        )
    check_one_scale(data)
    most = (2**31 - 1) // largest_product(weights)
    if data.quantization and terms > most:
        raise ValueError(
            f"a sum of {terms} quantised products could overflow 32 bits; the limit is {most}"
        )


def check_one_scale(tensor: Tensor) -> None:
    if tensor.quantization and tensor.quantization.axis is not None:
        raise ValueError(
            f"{tensor.name} has a scale for each item along axis {tensor.quantization.axis}, "
            "but only weights may; quantise it with axis=None"
        )


def check_scale_axis(weights: Tensor, axis: int | None) -> None:
    """`axis` is that of the output channels, if the weights have one."""
    given = weights.quantization and weights.quantization.axis
    if given not in (None, axis):
        raise ValueError(
            f"{weights.name} has its scales along axis {given}, but must have one scale"
            + f", or one for each output channel, which is axis {axis}" * (axis is not None)
        )


def is_symmetric(weights: Tensor) -> bool:
    """Whether 8-bit weights are signed and have no zero point, as dot products want them."""
    return weights.dtype == "int8" and not weights.has_zero_point


def largest_product(weights: Tensor) -> int:
    """Bound a product of bytes, once their zero points have been taken off."""
    return 255 * (128 if is_symmetric(weights) else 255)


def quantized(tensor: Tensor, axis: int | None = None, has_zero_point: bool = True) -> Tensor:
    """Return the tensor with a scale and a zero point that are given at each call."""
    return replace(tensor, quantization=Quantization(tensor.name, axis, has_zero_point))


def kept(tensor: Tensor, source: Tensor) -> Tensor:
    """Return a result that has the scale and the zero point of an input, if that has any."""
    given = source.quantization
    return replace(tensor, quantization=given and replace(given, owner=source.name))


def words(data: Tensor, weights: Tensor, rounded_to: str = "") -> list[str]:
    """Return what a problem's text says of its types. It says nothing of float32."""
    if rounded_to:
        return [f"precision={rounded_to}"]
    if not weights.quantization:
        return [data.dtype] * (data.dtype != "float32")
    asymmetric = [f"by {weights.dtype} with a zero point"] * (not is_symmetric(weights))
    return [f"quantized {data.dtype}", *asymmetric]


def described(
    data: Tensor, weights: Tensor, scales: str, axis: int | None
) -> tuple[Tensor, Tensor]:
    """Quantise the factors as an option of a written problem says: one of SCALES, or not at all."""
    if not scales:
        return data, weights
    if data.dtype not in BYTES:
        raise ValueError(f"scales need a dtype of uint8 or int8, not {data.dtype}")
    axis = None if one_of("scales", scales, SCALES) == "tensor" else axis
    return quantized(data), quantized(weights, axis, has_zero_point=scales == "asymmetric")


def cast_name(dtype: str) -> str:
    return "ml_dtypes.bfloat16" if dtype == "bfloat16" else f"np.{dtype}"


def byte_type(dtype: Any) -> str:
    name: str = np.dtype(dtype).name
    if name not in BYTES:
        raise TypeError(f"quantised data must be uint8 or int8, not {name}")
    return name


def checked_parameters(
    scale: Any, zero_point: Any, dtype: str, shape: tuple[int, ...] = (), axis: int | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a scale and a zero point as kernels read them: one each, or one for each item."""
    wanted = () if axis is None else (shape[axis],)
    scales, zeros = (
        _spread("scale", scale, "fiu", wanted),
        _spread("zero_point", zero_point, "iu", wanted),
    )
    with np.errstate(over="ignore"):
        rounded = scales.astype(np.float32)
    # A denormal scale would lose its digits, or count as 0.
    if (wrong := scales[~(np.isfinite(rounded) & (rounded >= np.finfo(np.float32).tiny))]).size:
        raise ValueError(f"scale must be positive and finite in float32, not {wrong[0]}")
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if (wrong := zeros[(zeros < least) | (zeros > most)]).size:
        raise ValueError(
            f"the zero point of {dtype} data must be from {least} to {most}, not {wrong[0]}"
        )
    return rounded, zeros.astype(dtype)


def _spread(name: str, value: Any, kinds: str, shape: tuple[int, ...]) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} must be {'a number' if 'f' in kinds else 'an int'}, not {value!r}")
    if array.shape != shape and array.size != 1:
        hint = f"or {shape[0]} of them" if shape else "unless axis says what they lie along"
        raise ValueError(f"{name} has shape {array.shape}, but must be one number, {hint}")
    return np.broadcast_to(array if array.shape == shape else array.reshape(()), shape)
