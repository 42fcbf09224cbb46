"""A problem's run-time sizes: which the caller chooses, and how they are read off arrays."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem

MIDDLING_SIZE = 256

Some = TypeVar("Some", bound=Problem)


def with_dynamic(problem: Some, dynamic: Any) -> Some:
    """Leave more than the batch to run time: every size that can be if True, or those named."""
    if isinstance(dynamic, bool):
        return problem.with_dynamic_sizes() if dynamic else problem
    if not isinstance(dynamic, list | tuple):
        raise TypeError(f'dynamic must be a bool or a list such as ["ih", "iw"], not {dynamic!r}')
    full = problem.with_dynamic_sizes()
    named = {*problem.dynamic, *(one_of("a dynamic size", k, free_labels(full)) for k in dynamic)}
    moved = [k for k, length in full.lengths().items() if named & {s.label for s in length.stairs}]
    return replace(full, dynamic=tuple(moved))


def free_labels(problem: Problem) -> list[str]:
    """Return the sizes that the caller chooses, as opposed to those that follow by a formula."""
    free = examples(problem).keys() - problem.formulas().keys()
    labels = [label for label in dict.fromkeys(problem.dynamic) if label in free]
    return sorted(labels, key=lambda label: bool(leader(problem, label)))


def leader(problem: Problem, label: str) -> str:
    """An operand's batch, such as "post0_mb", is 1 or the batch of the result. Name the latter."""
    last = label.rpartition("_")[2]
    return last if last != label and {label, last} <= set(problem.dynamic) else ""


def examples(problem: Problem) -> dict[str, int]:
    """Return the present length of each labelled axis."""
    tensors = problem.inputs + problem.outputs
    return {k: n for t in tensors for k, n in zip(t.labels, t.shape, strict=False) if k}


def fitted(problem: Some, shapes: Mapping[str, tuple[int, ...]]) -> Some:
    """Return the problem at the sizes that these shapes, of some of its tensors, imply.

    A size that shows only through a stride, like that of a gradient's input, is not settled by
    that. It then keeps the remainder that it has in `problem`.
    """
    tensors = problem.inputs + problem.outputs
    given = [t for t in tensors if t.name in shapes and len(shapes[t.name]) == len(t.shape)]
    sizes: dict[str, int] = {}
    for tensor in given:
        sizes = dict(zip(tensor.labels, shapes[tensor.name], strict=False)) | sizes
    sizes = {label: sizes[label] for label in problem.dynamic if label in sizes}
    hidden = hidden_sizes(problem, shapes)
    for tensor in given if hidden else ():
        for axis, length in enumerate(problem.shape_of(tensor)):
            if len(length.stairs) == 1 and (stair := length.stairs[0]).label in hidden:
                steps = shapes[tensor.name][axis] - tensor.shape[axis]
                guess = examples(problem)[stair.label] + steps * stair.divisor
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
    return unseen and {k for k in free_labels(problem) if k in unseen and not leader(problem, k)}
