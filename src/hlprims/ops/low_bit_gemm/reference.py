"""The product by weights of a few bits, with all of them written out in float64."""

import numpy as np

from hlprims.ops import scalar_reference
from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.low_bit_gemm import LowBitGemm


def low_bit_gemm(problem: LowBitGemm, arrays: Arrays) -> tuple[Array]:
    columns, bits = len(arrays["blocks"]), problem.bits
    blocks = np.ascontiguousarray(arrays["blocks"]).reshape(columns, problem.blocks, problem.pitch)
    words, numbers = blocks[..., : problem.words], blocks[..., problem.words :].view(np.float32)
    digits = np.unpackbits(words.view(np.uint8), -1, bitorder="little")
    codes = digits.reshape(columns, problem.blocks, problem.block, bits) @ 2.0 ** np.arange(bits)
    zero_points = numbers[..., 1:] if problem.has_zero_points else 2 ** (bits - 1)
    b = ((codes - zero_points) * numbers[..., :1]).reshape(columns, problem.blocks * problem.block)
    a = np.pad(arrays["a"], ((0, 0), (0, b.shape[1] - problem.k)))
    y = (_rounded(a, problem.block) if problem.rounds_a else a) @ b.T
    return (np.asarray(scalar_reference.apply(problem.post, y, arrays, problem.y)),)


def _rounded(a: Array, block: int) -> Array:
    blocks = a.reshape(-1, block)
    tops = abs(blocks).max(1, keepdims=True).clip(1e-35)
    return np.asarray(np.rint(blocks * (127 / tops)) * (tops / 127)).reshape(a.shape)
