"""How a problem's shapes follow from its run-time sizes, in a form that C can evaluate.

Every length is a constant times some staircases, `(size + offset) // divisor`: one for a window's
output, and one per axis for a flattened map. They are read off `Problem.resized`, so that no
primitive states its geometry twice.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from hlprims.problems.checks import MAX_EXTENT, one_of
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor

MIDDLING_SIZE = 256

Some = TypeVar("Some", bound=Problem)
Shapes = Sequence[tuple[int, ...]]


class Stair(NamedTuple):
    label: str
    offset: int = 0
    divisor: int = 1

    def at(self, sizes: Mapping[str, int]) -> int:
        return (sizes[self.label] + self.offset) // self.divisor


class Length(NamedTuple):
    scale: int
    stairs: tuple[Stair, ...] = ()

    def at(self, sizes: Mapping[str, int]) -> int:
        return self.scale * math.prod(stair.at(sizes) for stair in self.stairs)


@dataclass(frozen=True)
class Size:
    """A size that the caller chooses, as opposed to one that follows, like a window's output."""

    label: str
    example: int
    least: int
    most: int
    empties: bool = False
    """Whether there is nothing to compute when it is 0."""
    follows: str = ""
    """The label of the size that it must equal unless it is 1, if it may broadcast."""


def with_dynamic(problem: Some, dynamic: Any) -> Some:
    """Leave more than the batch to run time: every size that can be if True, or those named."""
    if isinstance(dynamic, bool):
        return problem.with_dynamic_sizes() if dynamic else problem
    if not isinstance(dynamic, list | tuple):
        raise TypeError(f'dynamic must be a bool or a list such as ["ih", "iw"], not {dynamic!r}')
    full = problem.with_dynamic_sizes()
    sizes = {size.label: size for size in free_sizes(full)} if dynamic else {}
    moved = set(problem.dynamic)
    for label in dynamic:
        size = sizes[one_of("a dynamic size", label, sizes)]
        ends = (_labelled(_resized(full, {label: n})) for n in (size.least, _probe_limit(size)))
        moved |= {name for name, _ in next(ends).items() ^ next(ends).items()}
    return replace(full, dynamic=tuple(label for label in full.dynamic if label in moved))


@functools.lru_cache(maxsize=64)
def free_sizes(problem: Problem) -> tuple[Size, ...]:
    """Return the sizes that the caller chooses, each with the range that it has on its own."""
    examples = _labelled(problem)
    least: dict[str, int] = {}

    def refuses(label: str, value: int) -> bool:
        try:
            _resized(problem, least | {label: value})
        except ValueError:
            return True
        return False

    def smallest(label: str) -> int:
        values = range(max(examples[label], 1))
        return bisect.bisect(values, False, lo=1, key=lambda n: not refuses(label, n))

    def described(label: str) -> Size:
        values = range(MAX_EXTENT + 1)
        most = bisect.bisect(values, False, lo=least[label], key=lambda n: refuses(label, n)) - 1
        if refuses(label, 0):
            return Size(label, examples[label], least[label], most)
        return Size(label, examples[label], 0, most, _resized(problem, least | {label: 0}).empty)

    for label in _free_labels(problem):
        least[label] = smallest(label)
    followers = [(label, leader) for label in examples if (leader := _leader(problem, label))]
    return (
        *map(described, least),
        *(Size(label, examples[label], 0, MAX_EXTENT, follows=to) for label, to in followers),
    )


def lengths(problem: Some, tensors: Callable[[Some], Sequence[Tensor]]) -> list[tuple[Length, ...]]:
    """Return the shape of each of `tensors(problem)`, as it depends on the problem's free sizes."""
    sizes = [size for size in free_sizes(problem) if not size.follows]
    base = {size.label: max(size.least, 1) for size in sizes}

    @functools.cache
    def shapes(**changed: int) -> Shapes:
        return [tensor.shape for tensor in tensors(_resized(problem, base | changed))]

    def length(index: int, axis: int, label: str) -> Length:
        if _leader(problem, label):
            return Length(1, (Stair(label),))
        stairs = []
        for size in sizes:
            values = range(base[size.label], _probe_limit(size) + 1)
            stairs += _stair(size.label, values, lambda at: shapes(**at)[index][axis])
        unit = Length(1, tuple(stairs)).at(base)
        return Length(shapes()[index][axis] // max(unit, 1), tuple(stairs))

    found = [
        tuple(length(index, axis, tensor.label(axis)) for axis in range(len(tensor.shape)))
        for index, tensor in enumerate(tensors(_resized(problem, base)))
    ]
    for step in (1, 2, 5):
        trial = {label: n + step * i for i, (label, n) in enumerate(base.items(), 1)}
        known = _with_followers(problem, trial)
        if shapes(**trial) != [tuple(n.at(known) for n in shape) for shape in found]:
            raise ValueError(f"the shapes of {problem} are no simple function of its dynamic sizes")
    return found


def fitted(problem: Some, shapes: Mapping[str, tuple[int, ...]]) -> Some:
    """Return the problem at the sizes that these shapes, of some of its tensors, imply.

    A size that shows only through a stride, like that of a gradient's input, is not settled by
    that. It then keeps the remainder that it has in `problem`.
    """
    tensors = problem.inputs + problem.outputs
    given = [len(shapes.get(tensor.name, ())) == len(tensor.shape) for tensor in tensors]
    sizes: dict[str, int] = {}
    for tensor in (tensor for tensor, known in zip(tensors, given, strict=True) if known):
        sizes = dict(zip(tensor.labels, shapes[tensor.name], strict=False)) | sizes
    sizes = {label: sizes[label] for label in problem.dynamic if label in sizes}
    if hidden := hidden_sizes(problem, shapes):
        examples = _labelled(problem)
        for tensor, known, shape in zip(tensors, given, own_lengths(problem), strict=True):
            for axis, length in enumerate(shape if known else ()):
                if len(length.stairs) == 1 and (stair := length.stairs[0]).label in hidden:
                    steps = shapes[tensor.name][axis] - tensor.shape[axis]
                    guess = examples[stair.label] + steps * stair.divisor
                    sizes.setdefault(stair.label, max(guess, 1))
    return problem.resized(sizes)


def middling(problem: Problem) -> Problem:
    """Return one nominal problem for all sizes, even if the primitive plans for several."""
    nominal = problem.nominal()
    try:
        return nominal.resized(dict.fromkeys(nominal.dynamic, MIDDLING_SIZE)).nominal()
    except ValueError:
        return nominal


def hidden_sizes(problem: Problem, names: Collection[str]) -> set[str]:
    """Return the labels of the free sizes that are the length of no axis of these tensors."""
    tensors = problem.inputs + problem.outputs
    unseen = set(problem.dynamic).difference(*(t.labels for t in tensors if t.name in names))
    return unseen and unseen.intersection(_free_labels(problem))


@functools.lru_cache(maxsize=64)
def own_lengths(problem: Problem) -> list[tuple[Length, ...]]:
    """Return the shapes of the problem's inputs and then of its outputs."""
    return lengths(problem, lambda resized: resized.inputs + resized.outputs)


def _free_labels(problem: Problem) -> list[str]:
    """Return the sizes that can still be changed when those before them are held."""
    examples = _labelled(problem)
    held: dict[str, int] = {}
    for label in problem.dynamic:
        if label in examples and not _leader(problem, label):
            with contextlib.suppress(ValueError):
                if problem.resized(held | {label: examples[label] + 1}) == problem.resized(held):
                    continue
            held[label] = examples[label]
    return list(held)


def _stair(label: str, values: range, measure: Callable[[dict[str, int]], int]) -> list[Stair]:
    """Find the first two steps of a length. Return its staircase, or none if it is level."""

    def height(value: int) -> int:
        return measure({label: value})

    def step_after(value: int) -> int:
        if height(value + 1) > height(value):
            return value + 1
        return values.start + bisect.bisect(values, height(value), key=height)

    if height(values[0]) == height(values[-1]):
        return []
    first = step_after(values.start)
    divisor, rise = step_after(first) - first, height(first) - height(first - 1)
    return [Stair(label, height(first) // max(rise, 1) * divisor - first, divisor)]


def _probe_limit(size: Size) -> int:
    """Return a size that is past any stride, but far from the limits of a padded copy."""
    return size.least + 1 + min((size.most - size.least) // 64, 1 << 16)


def _leader(problem: Problem, label: str) -> str:
    """An operand's batch, such as "post0_mb", is 1 or the batch of the result."""
    leader = label.rpartition("_")[2]
    return leader if leader != label and {label, leader} <= set(problem.dynamic) else ""


def _with_followers(problem: Problem, sizes: Mapping[str, int]) -> dict[str, int]:
    leaders = {label: _leader(problem, label) for label in problem.dynamic}
    return {**sizes, **{k: sizes[leader] for k, leader in leaders.items() if leader in sizes}}


def _resized(problem: Some, sizes: Mapping[str, int]) -> Some:
    return problem.resized(_with_followers(problem, sizes))


def _labelled(problem: Problem) -> dict[str, int]:
    tensors = problem.inputs + problem.outputs
    return {k: n for t in tensors for k, n in zip(t.labels, t.shape, strict=False) if k}
