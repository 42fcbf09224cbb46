"""A job: all that decides one kernel's code."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.schedules.knobs.base import Knobs
from hlprims.schedules.knobs.custom import CustomNest
from hlprims.schedules.targets import Target


@dataclass(frozen=True)
class Algorithm:
    """One way to compute a primitive. Its Halide parts are named, so that none is imported yet."""

    name: str
    definition: str
    """A function in hlprims.algorithms, as "module.function"."""
    nest: str
    """A function in hlprims.schedules."""
    knobs: type[Knobs] = field(repr=False)
    packings: Callable[["Job"], dict[str, "Job"]] | None = field(default=None, repr=False)
    """Gives the jobs that prepare some of the inputs, by name. A constant is prepared only once."""
    objection: Callable[[Any], str | None] | None = field(default=None, repr=False)
    """Gives the reason why a problem is beyond this algorithm, if it is."""
    suits: Callable[[Any, Target, Collection[str]], bool] | None = field(default=None, repr=False)
    """Tells whether it beats the algorithms after it, given which inputs are constants."""

    def objects_to(self, problem: Problem) -> str | None:
        return self.objection(problem) if self.objection else None


@dataclass(frozen=True)
class Job:
    algorithm: Algorithm
    problem: Problem
    """In canonical form."""
    knobs: Knobs
    target: Target
    custom: CustomNest | None = None
    """A user's loop nest, in place of the algorithm's."""
    origin: str = field(default="given", repr=False, compare=False)
    """Where the knobs came from, for people to read."""
    tuned: bool = field(default=False, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.algorithm.definition} {self.problem} for {self.target.name}"

    @property
    def schedule(self) -> str:
        return f"{self.custom.name} with {self.knobs}" if self.custom else str(self.knobs)

    @functools.cached_property
    def packings(self) -> dict[str, "Job"]:
        return self.algorithm.packings(self) if self.algorithm.packings else {}

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The kernel's inputs: the problem's, with the packed ones in their packed form."""
        return tuple(
            replace(self.packings[t.name].problem.outputs[0], name=t.name, packed=True)
            if t.name in self.packings
            else t
            for t in self.problem.inputs
        )

    def nominal(self) -> "Job":
        """Return the job that is compiled, which is the same for all sizes of the dynamic axes."""
        return replace(self, problem=self.problem.nominal())

    def with_packings(self) -> list["Job"]:
        """Return every job that a call needs, in the order in which they run."""
        return [*self.packings.values(), self]
