"""The range of each free size, which a bundle checks since it cannot ask the problem."""

import bisect
import functools
from dataclasses import dataclass

from hlprims.problems import sizes
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.problem import Problem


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


@functools.lru_cache(maxsize=64)
def ranges(problem: Problem) -> tuple[Size, ...]:
    """Return the free sizes, each with the range that it has when the others are smallest."""
    labels, examples = sizes.free_labels(problem), sizes.examples(problem)
    least = problem.least_sizes()

    def at(label: str, value: int) -> Problem | None:
        try:
            return problem.resized(least | {label: value})
        except ValueError:
            return None

    def described(label: str) -> Size:
        if leader := sizes.leader(problem, label):
            return Size(label, examples[label], 0, MAX_EXTENT, follows=leader)
        # The problem's own checks know its limits, so find the first value that they refuse.
        values = range(MAX_EXTENT + 1)
        most = bisect.bisect(values, False, lo=least[label], key=lambda n: not at(label, n)) - 1
        if nothing := at(label, 0):
            return Size(label, examples[label], 0, most, nothing.empty)
        return Size(label, examples[label], least[label], most)

    return tuple(map(described, labels))
