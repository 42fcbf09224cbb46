"""Nodes that the executor runs itself: sizes that depend on data, branches and loops.

The value of such an effect has no elements. Each of its outputs is a `Result` that reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlprims.graph.ir import Graph, Node, Op, Shape


class Effect(Op):
    outputs: Sequence[tuple[Shape, str]] = ()

    def result(self, node: Node) -> tuple[Shape, str]:
        return (), ""


@dataclass(frozen=True)
class Result(Op):
    index: int

    def result(self, node: Node) -> tuple[Shape, str]:
        effect = node.inputs[0].op
        assert isinstance(effect, Effect)
        return effect.outputs[self.index]


@dataclass(frozen=True)
class Builtin(Effect):
    """A few lines of C, in the file of this name in `runtime/c/builtins`."""

    name: str
    outputs: Sequence[tuple[Shape, str]] = ()
    in_place: bool = False
    """Whether its first output may be the memory of its first input."""


@dataclass(frozen=True)
class Bind(Effect):
    """Gives each symbol an element of the input, or a size if there is no input."""

    symbols: Sequence[int]
    sources: Sequence[int]
    """The elements' places in C order, or the sizes."""


@dataclass(frozen=True)
class Branch(Effect):
    """Its inputs are those of either case. A case that these sizes rule out is the reason why."""

    condition: int
    cases: tuple[Graph | str, Graph | str]
    free_axes: Sequence[tuple[int, int]]
    """The outputs' axes whose sizes depend on the case, and then a symbol for each."""
    symbols: Sequence[int]
    outputs: Sequence[tuple[Shape, str]] = ()

    @property
    def bodies(self) -> Sequence[Graph]:
        return [case for case in self.cases if isinstance(case, Graph)]


class State(NamedTuple):
    """The symbols of a loop at one moment."""

    iterations: int
    sizes: Sequence[int]
    """Those of the `free_axes`."""


@dataclass(frozen=True)
class Loop(Effect):
    """Its inputs are the values that it carries, and then those that its body only reads.

    The body gives the next carried values, and then items that are stacked along a new first axis.
    """

    body: Graph
    carried: int
    count: int | None
    """The most iterations."""
    goes_on: int | None
    """If given, the first carried value says whether to go on, and this symbol holds it."""
    is_reversed: bool
    """Whether the first item is stacked last."""
    free_axes: Sequence[tuple[int, int]]
    """The carried values' axes whose sizes change."""
    between: State
    within: State
    after: State
    appended: Mapping[int, bool]
    """The carried values that only grow at their end, of which the body gives just the new part.
    Each with whether what it was at first is wanted. If not, that part is left unwritten."""
    outputs: Sequence[tuple[Shape, str]] = ()

    @property
    def bodies(self) -> Sequence[Graph]:
        return [self.body]


def with_sizes(
    shapes: Sequence[Shape], axes: Sequence[tuple[int, int]], sizes: Sequence[int]
) -> list[Shape]:
    """Return the shapes with a size for each pair of a shape's place and an axis."""
    new = dict(zip(axes, sizes, strict=True))
    return [
        tuple(new.get((i, a), n) for a, n in enumerate(shape)) for i, shape in enumerate(shapes)
    ]
