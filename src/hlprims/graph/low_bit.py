"""Weights of a few bits, which stay so in memory wherever a product reads them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph import ops
from hlprims.graph.ir import Graph, Node, Op, Shape, Value, constant, name_nodes
from hlprims.graph.kinds.kernels import Gemm, LowBitGemm
from hlprims.graph.kinds.memory import Transpose

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Coded(Op):
    """A constant matrix with a scale for each block of each row. `keep_codes` replaces it."""

    codes: Array
    """Packed into bytes, by row and block."""
    scales: Array
    zero_points: Array
    bits: int
    terms: int
    """The length of a row, which may end within a block."""
    rounds_a: bool = False
    """Whether a product may round its other factor to int8."""

    def result(self, node: Node) -> tuple[Shape, str]:
        return (len(self.codes), self.terms), "float32"

    def times(self, a: Value) -> Value:
        """Return the product of `a` and this matrix's transpose."""
        (columns, _, size), bits = self.codes.shape, self.bits
        has_zeros = bool(np.any(self.zero_points != 1 << bits - 1))
        numbers = np.stack([self.scales, self.zero_points][: 1 + has_zeros], -1, dtype=np.float32)
        blocks = np.concatenate([self.codes, numbers.view(np.uint8)], -1)
        words = constant(blocks.reshape(columns, -1).view(np.uint32))
        rows = ops.reshape(a, (math.prod(a.shape[:-1]), self.terms))
        y = ops.apply(LowBitGemm(bits, 8 * size // bits, has_zeros, self.rounds_a), rows, words)
        return ops.reshape(y, (*a.shape[:-1], columns))

    def decoded(self) -> Array:
        steps = unpacked(self.codes, self.bits) - np.float32(self.zero_points[..., None])
        blocks = np.multiply(steps, self.scales[..., None], dtype=np.float32)
        return blocks.reshape(len(blocks), -1)[:, : self.terms]


def packed(codes: Array, bits: int, multiple: int = 1) -> Array:
    """Join unsigned codes into bytes along the last axis, which zeros fill up to a multiple."""
    count = 8 // bits
    pads = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % math.lcm(count, multiple))]
    codes = np.pad(codes, pads)
    return np.asarray(sum(codes[..., place::count] << place * bits for place in range(count)))


def unpacked(codes: Array, bits: int) -> Array:
    places = np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape(codes[..., None] >> places & (1 << bits) - 1, (*codes.shape[:-1], -1))


def keep_codes(graph: Graph) -> None:
    """A product along the blocks takes the codes as they are. Any other reader gets floats."""
    for value, node in graph.nodes():
        b = node.inputs[1].node if isinstance(node.op, Gemm) else None
        if b and isinstance(b.op, Transpose) and isinstance(coded := b.inputs[0].op, Coded):
            made = coded.times(node.inputs[0])
            name_nodes([made], *node.origins)
            value.become(made)
    for value, node in graph.nodes():
        if isinstance(node.op, Coded):
            value.node, value.data = None, node.op.decoded()
        elif isinstance(node.op, Transpose) and (data := node.inputs[0].data) is not None:
            value.node, value.data = None, data.transpose(node.op.axes)
