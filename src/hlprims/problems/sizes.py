"""A problem's run-time sizes: which the caller chooses, what follows from them, and their limits.

All of it is found by posing the problem with a symbol for each size. Its own arithmetic then gives
the formulas, and its own checks leave the guards.
"""

import bisect
import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from hlprims.problems import dims
from hlprims.problems.caching import cached_property
from hlprims.problems.checks import MAX_EXTENT, one_of
from hlprims.problems.guards import Guards

if TYPE_CHECKING:
    from hlprims.problems.problem import Problem

Some = TypeVar("Some", bound="Problem")


@dataclass(frozen=True)
class Size:
    label: str
    example: int
    least: int
    most: int
    empties: bool = False
    """Whether there is nothing to compute when it is 0."""
    follows: str = ""
    """The label of the size that it must equal unless it is 1, if it may broadcast."""


class Symbolic:
    """A problem with a symbol for each size that the caller chooses, unless that is `fixed`."""

    def __init__(self, example: "Problem", fixed: Collection[str] = ()) -> None:
        self.example, self.guards, known = example, Guards(), examples(example)
        self._leaders = {k: k.rpartition("_")[2] for k in example.dynamic if k.endswith("_mb")}
        typical = {label: max(dims.generic(size), 1) for label, size in known.items()}
        sizes = {
            label: known[label] if label in fixed else dims.symbol(label, typical[label])
            for label in example.dynamic
            if label in known
        }
        self.batches = {label: size for label, size in sizes.items() if label in self._leaders}
        """An operand's batch, such as "post0_mb", is 1 or the result's, as each call has it. No
        check would pass such a symbol, so `problem` has the result's batch in its place."""
        with self.guards.recording():
            whole = {label: sizes.get(self._leaders[label], 1) for label in self.batches}
            self.problem = example.resized(sizes | whole)
            posed = examples(self.problem)
        own = {k: size for k, size in sizes.items() if k not in whole}
        self.formulas = {k: posed[k] for k, size in own.items() if posed[k] != size}
        """The sizes that follow from others, such as a window's output."""
        self.free = {k: size for k, size in own.items() if k not in self.formulas} | self.batches

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        tensors = self.problem.inputs + self.problem.outputs
        return {tensor.name: tensor.resized(self.batches).shape for tensor in tensors}

    @property
    def conditions(self) -> list[int]:
        """The problem is valid where each of these is at least 0."""
        zeros = [
            (n - 1) * (n - self.free.get(self._leaders[k], 1)) for k, n in self.batches.items()
        ]
        return [*self.guards.conditions, *zeros, *(-zero for zero in zeros)]

    def hidden(self, names: Collection[str]) -> set[str]:
        """Return the labels of the free sizes that are the length of no axis of these tensors."""
        tensors = self.example.inputs + self.example.outputs
        return set(self.free).difference(
            self.batches, *(t.labels for t in tensors if t.name in names)
        )

    def least_sizes(self) -> dict[str, int]:
        """Return the smallest value of each free size at which no axis is empty."""

        def least(label: str, size: int) -> int:
            values = range(dims.typical(size))
            return bisect.bisect(values, False, lo=1, key=lambda n: self._allows({label: n}))

        return {label: least(label, size) for label, size in self.free.items()}

    @cached_property
    def ranges(self) -> tuple[Size, ...]:
        """The free sizes, each with the range that it has when the others are smallest."""
        least, known = self.least_sizes(), examples(self.example)

        def described(label: str) -> Size:
            def is_past(value: int) -> bool:
                return not self._allows(least | {label: value})

            if label in self.batches:
                return Size(label, known[label], 0, MAX_EXTENT, follows=self._leaders[label])
            most = bisect.bisect(range(MAX_EXTENT + 1), False, lo=least[label], key=is_past) - 1
            if is_past(0):
                return Size(label, known[label], least[label], most)
            return Size(
                label, known[label], 0, most, self.example.resized(least | {label: 0}).empty
            )

        return tuple(map(described, self.free))

    def _allows(self, values: Mapping[str, int]) -> bool:
        """Whether the sizes are within the limits. An equation, as for an even size, is none."""
        limits = (c for c in self.guards.conditions if -c not in self.guards.conditions)
        return all(dims.at(limit, values) >= 0 for limit in limits)


symbolic = functools.lru_cache(maxsize=64)(Symbolic)
"""Whoever records more guards must make a `Symbolic` of their own."""


def with_dynamic(problem: Some, dynamic: Any) -> Some:
    """Leave more than the batch to run time: every size that can be if True, or those named."""
    if isinstance(dynamic, bool):
        return problem.with_dynamic_sizes() if dynamic else problem
    if not isinstance(dynamic, list | tuple):
        raise TypeError(f'dynamic must be a bool or a list such as ["ih", "iw"], not {dynamic!r}')
    posed = symbolic(full := problem.with_dynamic_sizes())
    named = {*problem.dynamic, *(one_of("a dynamic size", k, posed.free) for k in dynamic)}
    named |= {k for k, n in posed.formulas.items() if named & {s.text for s in dims.symbols(n)}}
    return replace(full, dynamic=tuple(k for k in dict.fromkeys(full.dynamic) if k in named))


def standardized(problem: Some) -> Some:
    """Return the problem at run-time sizes that owe nothing to its own, to serve as a key."""
    for size in (1, 64):  # These are quicker to try than the limits are to find.
        with contextlib.suppress(ValueError):
            return problem.resized(dict.fromkeys(problem.dynamic, size))
    return problem.resized(symbolic(problem).least_sizes())


def examples(problem: "Problem") -> dict[str, int]:
    """Return the present length of each labelled axis."""
    tensors = problem.inputs + problem.outputs
    return {k: n for t in tensors for k, n in zip(t.labels, t.shape, strict=False) if k}


def fitted(problem: Some, shapes: Mapping[str, tuple[int, ...]]) -> Some:
    """Return the problem at the sizes that these shapes, of some of its tensors, imply.

    A size that shows only through a stride, like that of a gradient's input, is not settled by
    that. It then keeps the remainder that it has in `problem`.
    """
    posed, sizes = symbolic(problem), dict[str, int]()
    hidden = posed.hidden(shapes)
    for tensor in problem.inputs + problem.outputs:
        if len(shape := shapes.get(tensor.name, ())) != len(tensor.shape):
            continue
        for axis, size in enumerate(shape):
            if tensor.label(axis) in posed.free:
                sizes.setdefault(tensor.label(axis), size)
            elif (
                hidden
                and (line := dims.affine(posed.shapes[tensor.name][axis]))
                and line.label in hidden
            ):
                steps = (size - tensor.shape[axis]) * line.divisor // line.factor
                sizes.setdefault(line.label, max(examples(problem)[line.label] + steps, 1))
    return problem.resized(sizes)
