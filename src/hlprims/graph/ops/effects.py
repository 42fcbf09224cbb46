"""The steps that bind symbols, which each graph collects while it is built."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from hlprims.graph.ir import Graph, Link, Value
from hlprims.graph.kinds.control import Bind, Branch, Effect, Result
from hlprims.graph.kinds.kernels import Elementwise
from hlprims.graph.ops.nodes import apply
from hlprims.problems import dims, guards

GUESSED = 64
"""Stands for a number that data will tell. A window of any usual size fits in so many."""


@dataclass
class Scope:
    effects: list[Value] = field(default_factory=list)
    sizes: dict[Value, NDArray[Any]] = field(default_factory=dict)
    """The elements of the values that have been read as sizes."""
    non_zeros: dict[Value, Value] = field(default_factory=dict)
    """Each use of a mask asks for them again, and all must get one count."""
    iterations: tuple[int, ...] = ()
    """The counter of each loop that the graph lies in."""
    draws: Iterator[int] = field(default_factory=itertools.count)
    """Numbers the random nodes of the whole model."""


_SCOPE = ContextVar[Scope]("that of the graph that is being built")
current_scope = _SCOPE.get


@contextlib.contextmanager
def collecting_effects(*iteration: int) -> Iterator[list[Value]]:
    outer = _SCOPE.get(Scope())
    scope = Scope(iterations=(*outer.iterations, *iteration), draws=outer.draws)
    token = _SCOPE.set(scope)
    try:
        yield scope.effects
    finally:
        _SCOPE.reset(token)


def checkpoint() -> Callable[[], None]:
    """Return a function that forgets the symbols, guards and effects that are made after this."""
    asked, scope = guards.current(), current_scope()
    saved, count = asked.saved(), len(scope.effects)
    told, found = dict(scope.sizes), dict(scope.non_zeros)

    def undo() -> None:
        vars(asked).update({name: copy.copy(value) for name, value in saved.items()})
        del scope.effects[count:]
        scope.sizes, scope.non_zeros = dict(told), dict(found)

    return undo


def effect(op: Effect, *inputs: Value) -> list[Value]:
    current_scope().effects.append(made := apply(op, *inputs))
    return [apply(Result(index), made) for index in range(len(op.outputs))]


def bind(
    x: Value,
    places: Sequence[int] = (0,),
    least: int = -dims.LARGEST,
    most: int = dims.LARGEST,
    typical: int = GUESSED,
) -> list[int]:
    """Return a symbol for each of these elements, which the caller knows to lie within the ends."""
    if x.dtype == "bool":
        least, most = 0, 1
    elif x.dtype != "int64":
        x = apply(Elementwise(), x, chain=[Link("cast", dtype="int64")])
    symbols = guards.current().bound(*[(typical, least, most)] * len(places))
    effect(Bind(symbols, places), x)
    return symbols


def renamed(
    size: int, least: int = -dims.LARGEST, most: int = dims.LARGEST, is_guessed: bool = False
) -> int:
    """Return a symbol in place of a long expression, whose ends the caller may know better.

    A difference of two guesses says nothing, and so `is_guessed` anew.
    """
    if not dims.stage(size):
        return size
    (symbol,) = guards.current().bound((GUESSED if is_guessed else dims.typical(size), least, most))
    effect(Bind([symbol], [size]))
    return symbol


def require(size: int, complaint: str) -> None:
    """Fail a run that gets here with a negative size. A guard would hold for all of the run."""
    if dims.bounds(size)[0] < 0:
        effect(Branch(size + 1, (Graph([], []), complaint), [], []))


def is_negative(size: int) -> int:
    """Return 1 or 0 as an expression, and so without a guard that other data would break."""
    return -dims.maximum(dims.minimum(size, 0), -1)
