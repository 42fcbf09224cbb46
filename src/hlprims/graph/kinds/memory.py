"""Nodes that only say where numbers lie, or how bytes are to be read."""

from dataclasses import dataclass
from typing import Any

from hlprims.graph.ir import Alias, Node, Op, Shape
from hlprims.problems import guards


@dataclass(frozen=True)
class Reshape(Alias):
    shape: Shape

    def result(self, node: Node) -> tuple[Shape, str]:
        return self.shape, node.inputs[0].dtype


@dataclass(frozen=True)
class Transpose(Alias):
    axes: tuple[int, ...]

    def result(self, node: Node) -> tuple[Shape, str]:
        (x,) = node.inputs
        return tuple(map(x.shape.__getitem__, self.axes)), x.dtype


@dataclass(frozen=True)
class Slice(Alias):
    axis: int
    start: int
    count: int
    step: int = 1

    def result(self, node: Node) -> tuple[Shape, str]:
        (x,) = node.inputs
        return (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]), x.dtype


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def result(self, node: Node) -> tuple[Shape, str]:
        parts, axis = node.inputs, self.axis
        first, *others = ((*part.shape[:axis], 0, *part.shape[axis + 1 :]) for part in parts)
        if len({(p.dtype, p.ndim) for p in parts}) > 1 or not all(
            guards.agree(first, s) for s in others
        ):
            raise ValueError(f"{[(p.shape, p.dtype) for p in parts]} do not fit along axis {axis}")
        return (*first[:axis], sum(p.shape[axis] for p in parts), *first[axis + 1 :]), parts[
            0
        ].dtype


@dataclass(frozen=True)
class Pad(Op):
    """A window takes it over, or else it becomes a concatenation."""

    pads: tuple[tuple[int, int], ...]
    fill: Any

    def result(self, node: Node) -> tuple[Shape, str]:
        (x,) = node.inputs
        return tuple(
            size + sum(pair) for size, pair in zip(x.shape, self.pads, strict=True)
        ), x.dtype


@dataclass(frozen=True)
class Quantize(Op):
    scale: float
    zero_point: int
    dtype: str

    def result(self, node: Node) -> tuple[Shape, str]:
        return node.inputs[0].shape, self.dtype


@dataclass(frozen=True)
class Dequantize(Op):
    scale: float
    zero_point: int

    def result(self, node: Node) -> tuple[Shape, str]:
        return node.inputs[0].shape, "float32"
