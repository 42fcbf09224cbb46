"""Weights in those of GGUF's formats whose blocks have 32 numbers and one scale."""

import math
from collections.abc import Sequence

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.low_bit import Array, Coded, packed
from hlprims.onnx.files import type_name
from hlprims.onnx.operators.table import Fixed, operator

BLOCK = 32
_SCALE, _LEAST, _FIFTH = ("scale", "<f2"), ("least", "<f2"), ("fifth", "u1", 4)
_NIBBLES = ("nibbles", "u1", BLOCK // 2)
_FORMATS = {
    "gguf:q4_0": ([_SCALE, _NIBBLES], range(-8, 8)),
    "gguf:q4_1": ([_SCALE, _LEAST, _NIBBLES], range(16)),
    "gguf:q5_0": ([_SCALE, _FIFTH, _NIBBLES], range(-16, 16)),
    "gguf:q5_1": ([_SCALE, _LEAST, _FIFTH, _NIBBLES], range(32)),
    "gguf:q8_0": ([_SCALE, ("bytes", "u1", BLOCK)], range(-128, 128)),
    "gguf:iq4_nl": (
        [_SCALE, _NIBBLES],
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
    ),
    "gguf:mxfp4": (
        [("exponent", "u1"), _NIBBLES],
        [sign * halves for sign in (1, -1) for halves in (0, 1, 2, 3, 4, 6, 8, 12)],
    ),
}
"""The fields of a block, and the multiple of its scale that each code stands for."""


@operator("DequantizePacked")
def _dequantize_packed(
    x: Fixed, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    if format not in _FORMATS:
        raise UnsupportedError(f"its format is {format!r}, and not one of {', '.join(_FORMATS)}")
    (fields, levels), dtype = _FORMATS[format], type_name(output_dtype)
    names = (layout := np.dtype(fields)).names or ()
    if not shape or shape[-1] % BLOCK or x.nbytes * BLOCK != math.prod(shape) * layout.itemsize:
        raise ValueError(f"{x.nbytes} bytes of {format} do not fill the shape {tuple(shape)}")
    blocks = np.frombuffer(x.tobytes(), layout)
    scales, codes = _scales(blocks, names), _codes(blocks, names)
    if format in ("gguf:q4_0", "gguf:q8_0") and len(shape) == 2 and x.size and dtype == "float32":
        bits, table = len(levels).bit_length() - 1, scales.reshape(shape[0], -1)
        codes, zeros = (
            packed(codes, bits).reshape(*table.shape, -1),
            np.full_like(table, -levels[0]),
        )
        return ops.apply(Coded(codes, table, zeros, bits, shape[1]))
    with np.errstate(over="ignore", invalid="ignore"):
        y = np.array(levels, np.float32)[codes] * scales[:, None]
        y = (y + blocks["least"][:, None] if "least" in names else y).astype(dtype)
    return constant(y.reshape(shape), "float32" if dtype == "float16" else dtype)


def _scales(blocks: Array, names: Sequence[str]) -> Array:
    if "scale" in names:
        return blocks["scale"].astype(np.float32)
    return np.asarray(np.ldexp(np.float32(1), blocks["exponent"].astype(int) - 128))


def _codes(blocks: Array, names: Sequence[str]) -> Array:
    """The low halves of a block's bytes are its first codes, and the high halves its last."""
    if "bytes" in names:
        return np.asarray(blocks["bytes"] ^ 128)
    codes = np.hstack([blocks["nibbles"] & 15, blocks["nibbles"] >> 4])
    if "fifth" in names:
        codes |= np.unpackbits(blocks["fifth"], 1, bitorder="little") << 4
    return codes
