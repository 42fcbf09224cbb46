"""The graph: values, and the nodes that compute them.

A value points to its node, so the graph is whatever its outputs and its effects reach. A pass gives
a value another node, and so never has to find that value's readers. `kinds` has the kinds of node.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims import post
from hlprims.engine.arrays import Quantized
from hlprims.problems import dims, guards, scalar
from hlprims.problems import post as posts

Shape = tuple[int, ...]


class UnsupportedError(ValueError):
    """An operation has no translation. The message says why."""


def first_cause(error: BaseException) -> BaseException:
    """Return an error as it was raised, before the nodes around it added their names."""
    return first_cause(error.__cause__) if error.__cause__ else error


class Origin(NamedTuple):
    """A front end's operation."""

    layer: str
    operation: str


class Op(ABC):
    """A kind of node, with its options as its fields."""

    @abstractmethod
    def result(self, node: "Node") -> tuple[Shape, str]:
        """Return the shape and the type, or say what is wrong with the inputs."""

    @property
    def bodies(self) -> Sequence["Graph"]:
        return ()


@dataclass(eq=False)
class Value:
    first_shape: Shape
    dtype: str
    node: "Node | None" = None
    data: NDArray[Any] | None = None
    """A constant's. An input has neither this nor a node."""
    scale: tuple[float, int] | None = None
    """For bytes that stand for real numbers, the scale and the zero point."""
    bytes: Quantized | None = None
    """For a constant that was stored quantised, the form that it had."""

    @property
    def shape(self) -> Shape:
        return guards.simplified(self.first_shape)

    @property
    def ndim(self) -> int:
        return len(self.first_shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def number(self) -> float | None:
        """Its only element, if it is a constant that has just one."""
        return float(self.data.item()) if self.data is not None and self.size == 1 else None

    @property
    def known(self) -> NDArray[Any] | None:
        """Its elements, if they are constants or expressions of sizes."""
        if not isinstance(op := self.op, Sizes):
            return self.data
        sizes = guards.simplified(op.sizes)
        return np.array(sizes, self.dtype if dims.are_fixed(sizes) else object).reshape(op.shape)

    def become(self, other: "Value", absorbed: Iterable["Node"] = ()) -> None:
        """Be computed as `other` is, by a node that also does the work of some old ones."""
        assert (other.shape, other.dtype) == (self.shape, self.dtype)
        node = other.node or Node(Retype(), [other])
        origins = (
            origin for each in (node, *absorbed, self.node) if each for origin in each.origins
        )
        self.node = replace(node, origins=list(dict.fromkeys(origins)))


class Link(NamedTuple):
    """An operation of a scalar expression. Its fields are those of `scalar.Op`."""

    name: str
    numbers: tuple[Any, ...] = ()
    operand: Value | None = None
    reads: tuple[int, ...] = (-1,)
    dtype: str = "float32"

    @property
    def op(self) -> scalar.Op:
        if self.name == "quantize":
            return posts.quantize(*self.numbers)
        defaults = [*scalar.FUNCTIONS[self.name].parameters.values()][len(self.numbers) :]
        numbers = [*map(float, self.numbers), *defaults]
        made = scalar.Op(self.name) if None in numbers else posts.with_numbers(self.name, *numbers)
        return replace(made, reads=self.reads, dtype=self.dtype)

    @property
    def is_post_op(self) -> bool:
        """Whether it is arithmetic on floats that may as well be done in bfloat16 or on bytes."""
        return self.dtype == "float32" and self.name in (*post.__all__, "load", "round_to_step")


@dataclass(eq=False)
class Node:
    op: Op
    inputs: list[Value]
    chain: list[Link] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)

    @property
    def reads(self) -> list[Value]:
        return [*self.inputs, *(link.operand for link in self.chain if link.operand)]


@dataclass(frozen=True)
class Sizes(Op):
    """Integers that are expressions of sizes. They reach memory only if a kernel reads them."""

    sizes: tuple[int, ...]
    shape: Shape

    def result(self, node: Node) -> tuple[Shape, str]:
        return self.shape, "int64"


class Alias(Op):
    """It shares its input's memory, where that one's layout allows."""


@dataclass(frozen=True)
class Retype(Alias):
    """The same elements, perhaps with another scale."""

    def result(self, node: Node) -> tuple[Shape, str]:
        return node.inputs[0].shape, node.inputs[0].dtype


@dataclass(eq=False)
class Graph:
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    effects: Sequence[Value] = ()
    """Those that bind symbols. They run first and in order, since any later size may need them."""

    def nodes(self) -> Iterator[tuple[Value, Node]]:
        """Yield the values that are computed, each after all that it reads, with its node."""
        stack = [(value, False) for value in reversed([*self.effects, *self.outputs])]
        order, seen = [], set()
        while stack:
            value, is_ready = stack.pop()
            if is_ready:
                order.append(value)
            elif value.node and value not in seen:
                seen.add(value)
                stack += [(value, True), *((read, False) for read in reversed(value.node.reads))]
        return ((value, value.node) for value in order if value.node)

    def values(self) -> list[Value]:
        return [value for value, _ in self.nodes()]

    def readers(self) -> defaultdict[Value, list[Value | None]]:
        """Return who reads each value, once for each time. None is the caller."""
        found = defaultdict[Value, list[Value | None]](list)
        for value, node in self.nodes():
            for read in node.reads:
                found[read].append(value)
        for value in self.outputs:
            found[value].append(None)
        return found

    def verify(self) -> None:
        """Check that each value is what its node gives, and reads only what is there before it."""
        there = set(self.inputs)
        for value, node in self.nodes():
            if any(read.data is None and read not in there for read in node.reads):
                raise AssertionError(f"{node.op} reads itself, or an input of another graph")
            shape, dtype = node.op.result(node)
            if (guards.simplified(shape), dtype) != (value.shape, value.dtype):
                raise AssertionError(
                    f"{node.op} gives {dtype} {shape}, not {value.dtype} {value.shape}"
                )
            there.add(value)


def constant(data: Any, dtype: Any = None) -> Value:
    array = np.asarray(data, dtype)
    return Value(array.shape, array.dtype.name, data=array)


def name_nodes(results: Iterable[Value], *origins: Origin) -> None:
    """Name the operation for which a front end has just built these."""
    stack = list(results) if origins else []
    while stack:
        if (node := stack.pop().node) and not node.origins:
            node.origins.extend(origins)
            stack += node.reads
            stack += (value for body in node.op.bodies for value in (*body.outputs, *body.effects))
