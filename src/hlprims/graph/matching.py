"""Patterns as data: trees that are matched against a value and what it is computed from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hlprims.graph.ir import Graph, Op, Value
from hlprims.graph.kinds.kernels import function_of


class Match(NamedTuple):
    named: Mapping[str, Any]
    inside: tuple[Value, ...]
    """The values whose nodes the pattern spells out."""


@dataclass(frozen=True)
class Pattern:
    """With no kind it matches any value. A name that comes twice stands for one thing."""

    name: str = ""
    kind: type[Op] | type[float] | str | None = None
    """A kind of node, the name of a scalar function, or `float` for a number."""
    reads: Sequence["Pattern | float"] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    alternatives: tuple["Pattern", ...] = ()

    def __or__(self, other: "Pattern") -> "Pattern":
        return Pattern(alternatives=(self, other))

    def named(self, name: str) -> "Pattern":
        return replace(self, name=name)

    def matches(self, given: Value | float, so_far: Match) -> Iterator[Match]:
        if self.name and so_far.named.get(self.name, given) != given:
            return
        so_far = so_far._replace(named={**so_far.named, self.name: given})
        if self.alternatives:
            for each in self.alternatives:
                yield from each.matches(given, so_far)
        elif self.kind is float:
            yield from [so_far] * (
                (given.number if isinstance(given, Value) else given) is not None
            )
        elif isinstance(given, Value) and self.kind is None:
            yield so_far
        elif isinstance(given, Value) and (reads := self._reads_of(given)):
            yield from _all(self.reads, reads, so_far._replace(inside=(*so_far.inside, given)))

    def _reads_of(self, value: Value) -> Sequence[Value | float]:
        if not (node := value.node):
            return ()
        if isinstance(self.kind, type):
            is_kind = isinstance(node.op, self.kind) and not node.chain
            fits = is_kind and all(getattr(node.op, k) == v for k, v in self.options.items())
            return node.inputs[: len(self.reads)] * fits
        return [*node.reads, *node.chain[-1].numbers] if function_of(value) == self.kind else ()


def node(kind: type[Op] | str, /, *reads: Pattern | float, **options: Any) -> Pattern:
    return Pattern("", kind, reads, options)


def number(name: str = "") -> Pattern:
    return Pattern(name, float)


def match(pattern: Pattern, value: Value) -> Mapping[str, Any]:
    """Return what the names stand for, or nothing."""
    return next((found.named for found in pattern.matches(value, Match({}, ()))), {})


def rewrite(graph: Graph, pattern: Pattern, build: Callable[..., Value | None]) -> None:
    """Replace each match whose inner values nothing else reads. `build` takes the names."""
    readers = graph.readers()
    for value in graph.values():
        for named, inside in pattern.matches(value, Match({}, ())):
            is_private = all(r in inside for v in inside if v is not value for r in readers[v])
            made = build(**{k: v for k, v in named.items() if k}) if is_private else None
            if made and made.shape == value.shape:
                value.become(made, [each.node for each in inside[:0:-1] if each.node])
                break


def _all(
    patterns: Sequence[Pattern | float], given: Sequence[Value | float], so_far: Match
) -> Iterator[Match]:
    if not patterns or len(patterns) != len(given):
        yield from [so_far] * (len(patterns) == len(given))
    elif isinstance(patterns[0], Pattern):
        for found in patterns[0].matches(given[0], so_far):
            yield from _all(patterns[1:], given[1:], found)
    elif patterns[0] == getattr(given[0], "number", given[0]):
        yield from _all(patterns[1:], given[1:], so_far)
