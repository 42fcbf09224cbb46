"""Matrix products."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import chains
from hlprims.engine.arrays import Array, Constant, as_array, dtype_of, typed
from hlprims.engine.memory import allocator, matrix_layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import data_type
from hlprims.ops.gemm.entry import BLOCKED_GEMM, GEMM
from hlprims.problems.blocked_gemm import BlockedGemm
from hlprims.problems.checks import one_of, whole
from hlprims.problems.gemm import DTYPES, RESULT_TYPES, Gemm, factors
from hlprims.problems.tensor import Tensor, ceil_div

_BLOCK_AXES = {"a": (0, 2, 3, 1), "b": (2, 0, 3, 1), "c": (2, 0, 3, 1)}
"""How each matrix is stored, of: block along rows, row, block along columns, column."""


@primitive
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    post: Sequence[chains.Step] = (),
    precision: str = "float32",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return `alpha * a @ b + beta * c`, in float32, bfloat16 or float64.

    `Quantized` factors give float32. int16, and uint8 or int8 by int8, give exact int32.
    Leading axes broadcast and vectors are taken as in `np.matmul`; `c` broadcasts to the result,
    and may be `out`. Transposes and slices are read from the strides, without a copy. In a plan,
    `hp.constant(b)` is packed once, and `a` may have any number of rows at each call.
    With a `precision` of "int16" or "int8", float32 is multiplied in that type: each row of `a` and
    each column of `b` is scaled and rounded by itself.
    """
    arrays = _operands(a, b, c) | chains.operands(post)
    options = (alpha, beta, post, isinstance(b, Constant), precision)
    return Request(GEMM, _describe, arrays, options, out, isa, schedule)


@primitive
def blocked_gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return `alpha * a @ b + beta * c` in LIBXSMM's block storage, which `to_blocks` makes.

    The shapes are a (M/bm, K/bk, bk, bm), b (N/bn, K/bk, bn, bk), and (N/bn, M/bm, bn, bm) for `c`
    and the result. They are float32 or float64, or int16 with a result of int32.
    """
    arrays = _operands(a, b, c)
    return Request(BLOCKED_GEMM, _describe_blocked, arrays, (alpha, beta), out, isa, schedule)


def to_blocks(matrix: Any, role: str, block: int | tuple[int, int]) -> NDArray[Any]:
    """Copy a matrix into the storage that `blocked_gemm` takes as its "a", "b" or "c".

    `block` is one size, or a block's rows and columns: (bm, bk), (bk, bn) or (bm, bn). Zeros fill
    the blocks that the matrix does not.
    """
    axes = _BLOCK_AXES[one_of("role", role, _BLOCK_AXES)]
    matrix = np.asarray(as_array("matrix", matrix))
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have two axes, but has shape {matrix.shape}")
    height, width = _two_sizes("block", block if np.ndim(block) else (block, block), 1)
    rows, columns = matrix.shape
    cut = (ceil_div(rows, height), height, ceil_div(columns, width), width)
    tensor = Tensor("the result", tuple(cut[axis] for axis in axes), dtype=matrix.dtype.name)
    tensor.check_size()
    if rows % height or columns % width:
        matrix = np.pad(matrix, ((0, -rows % height), (0, -columns % width)))
    blocks = np.asarray(allocator(tensor)())
    blocks[...] = matrix.reshape(cut).transpose(axes)
    return blocks


def from_blocks(blocks: Any, role: str, shape: tuple[int, int] | None = None) -> NDArray[Any]:
    """Copy a matrix out of block storage. Its `shape` leaves out the zeros that filled blocks."""
    axes = _BLOCK_AXES[one_of("role", role, _BLOCK_AXES)]
    blocks = np.asarray(as_array("blocks", blocks))
    if blocks.ndim != 4:
        raise ValueError(f"blocks must have four axes, but has shape {blocks.shape}")
    cut = blocks.transpose(np.argsort(axes))
    held = (cut.shape[0] * cut.shape[1], cut.shape[2] * cut.shape[3])
    rows, columns = held if shape is None else _two_sizes("shape", shape, 0)
    if rows > held[0] or columns > held[1]:
        raise ValueError(f"shape is {shape}, but the blocks hold only {held}")
    return np.ascontiguousarray(cut.copy().reshape(held)[:rows, :columns])


def _two_sizes(name: str, sizes: Any, least: int) -> tuple[int, int]:
    if np.shape(sizes) != (2,):
        raise ValueError(f"{name} must be (rows, columns), not {sizes!r}")
    return whole(name, sizes[0], least), whole(name, sizes[1], least)


def _operands(a: Any, b: Any, c: Any) -> dict[str, Any]:
    return {"a": a, "b": b} if c is None else {"a": a, "b": b, "c": c}


def _describe(
    arrays: Mapping[str, Array],
    alpha: float,
    beta: float,
    post: Sequence[chains.Step],
    constant_b: bool,
    precision: str,
) -> Gemm:
    data_type("a", arrays["a"], DTYPES)
    tensors = {
        name: typed(Tensor(name, array.shape, matrix_layout_of(array)), array, name == "b")
        for name, array in arrays.items()
        if name in ("a", "b", "c", "out")
    }
    problem = Gemm.of(tensors["a"], tensors["b"], constant_b).with_precision(precision)
    # A result that lies like c can later take its place.
    like = tensors.get("out") or tensors.get("c")
    if like and like.shape == problem.y.shape and (like.name == "out" or not like.has_gaps):
        problem = replace(problem, y=replace(problem.y, layout=like.layout))
    result = problem.y if problem.y.shape else replace(problem.y, shape=(1,))
    return problem.scaled(alpha, beta, tensors.get("c")).with_post(
        chains.chain(post, arrays, result)
    )


def _describe_blocked(arrays: Mapping[str, Array], alpha: float, beta: float) -> BlockedGemm:
    a, b = arrays["a"].shape, arrays["b"].shape
    if len(a) != 4 or len(b) != 4 or (a[1], a[2]) != (b[1], b[3]):
        raise ValueError(
            f"a and b must have shapes (M/bm, K/bk, bk, bm) and (N/bn, K/bk, bn, bk), not {a} and "
            f"{b}; hp.to_blocks makes them"
        )
    dtype, has_c = dtype_of("a", arrays["a"], list(RESULT_TYPES)), "c" in arrays
    scales = factors(alpha, beta, has_c, RESULT_TYPES[dtype])
    return BlockedGemm((a[0], b[0], a[1]), (a[3], b[2], a[2]), dtype, has_c, *scales, dynamic=())
