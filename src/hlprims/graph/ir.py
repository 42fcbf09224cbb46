"""The graph: values, and the nodes that compute them.

A value points to its node, so the graph is whatever its outputs reach. A pass gives a value another
node, and so never has to find that value's readers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import Quantized

VIEWS = ("reshape", "transpose", "slice", "retype")
"""These share their input's memory where its layout allows. `retype` changes only the scale."""


class UnsupportedError(ValueError):
    """An operation has no translation. The message says why."""


class Origin(NamedTuple):
    """A front end's operation."""

    layer: str
    operation: str


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: str
    node: "Node | None" = None
    data: NDArray[Any] | None = None
    """A constant's. An input has neither this nor a node."""
    scale: tuple[float, int] | None = None
    """For bytes that stand for real numbers, the scale and the zero point."""
    bytes: Quantized | None = None
    """For a constant that was stored quantised, the form that it had."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def op(self) -> str:
        return self.node.op if self.node else ""

    @property
    def number(self) -> float | None:
        """Its only element, if it is a constant that has just one."""
        return float(self.data.item()) if self.data is not None and self.size == 1 else None

    def become(self, other: "Value", absorbed: Iterable["Node"] = ()) -> None:
        """Be computed as `other` is, by a node that also does the work of some old ones."""
        node = other.node or Node("reshape", [other])
        origins = (
            origin for each in (node, *absorbed, self.node) if each for origin in each.origins
        )
        self.node = replace(node, origins=list(dict.fromkeys(origins)))


class Link(NamedTuple):
    """A post-op, by its name in `hp.post`."""

    name: str
    numbers: tuple[Any, ...] = ()
    operand: Value | None = None


@dataclass(eq=False)
class Node:
    op: str
    """A view, "concat", "pad", "quantize", "dequantize", or one of `calls.FUNCTIONS`."""
    inputs: list[Value]
    options: dict[str, Any] = field(default_factory=dict)
    chain: list[Link] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)

    @property
    def reads(self) -> list[Value]:
        return [*self.inputs, *(link.operand for link in self.chain if link.operand)]


@dataclass
class Graph:
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def values(self) -> list[Value]:
        """Return those that are computed, each after all that it reads."""
        order: dict[Value, None] = {}
        stack = [(value, False) for value in reversed(self.outputs)]
        seen = set()
        while stack:
            value, is_ready = stack.pop()
            if is_ready:
                order[value] = None
            elif value.node and value not in seen:
                seen.add(value)
                stack += [(value, True), *((read, False) for read in reversed(value.node.reads))]
        return list(order)

    def readers(self) -> defaultdict[Value, list[Value | None]]:
        """Return who reads each value, once for each time. None is the caller."""
        found = defaultdict[Value, list[Value | None]](list)
        for value in self.values():
            assert value.node
            for read in value.node.reads:
                found[read].append(value)
        for value in self.outputs:
            found[value].append(None)
        return found


def constant(data: Any, dtype: Any = None) -> Value:
    array = np.asarray(data, dtype)
    return Value(array.shape, array.dtype.name, data=array)


def credit(results: Iterable[Value], *origins: Origin) -> None:
    """Name the operation for which a front end has just built these."""
    stack = list(results) if origins else []
    while stack:
        if (node := stack.pop().node) and not node.origins:
            node.origins.extend(origins)
            stack += node.reads
