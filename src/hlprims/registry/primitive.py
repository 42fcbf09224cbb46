"""A registry entry: all that builds, tests, benchmarks and the command line know of a primitive."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.registry.job import Algorithm, Job
from hlprims.schedules.knobs.base import Knobs
from hlprims.schedules.targets import Target

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Option:
    """Something that a problem string cannot say. A flag, or a key in a build's description."""

    default: str | bool | Sequence[str]
    help: str


def small_integers(problem: Problem, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    """Return inputs on which float32 sums are exact, in whatever order they are taken."""
    return {t.name: rng.integers(-4, 5, t.shape, np.int8).astype(t.dtype) for t in problem.inputs}


@dataclass(frozen=True)
class Primitive:
    name: str
    algorithms: tuple[Algorithm, ...]
    """In order of preference. Several may share a name."""
    parse: Callable[..., Problem]
    """Makes a problem from its text and a keyword for each option."""
    options: Mapping[str, Option] = field(hash=False)
    reference: Callable[[Any, Arrays], tuple[NDArray[Any], ...]]
    """Computes the outputs in NumPy, from plain arrays by name."""
    weights: tuple[str, ...] = ()
    """The inputs that are constants in inference, and so in benchmarks."""
    sample: Callable[[Any, np.random.Generator], dict[str, NDArray[Any]]] = small_integers
    tolerance: Callable[[Job], float] | None = None
    """Gives the error allowed on a sample, as a share of the largest output. None means exact."""

    def problem(self, text: str, **options: Any) -> Problem:
        for name in options:
            one_of(f"an option of {self.name}", name, self.options)
        defaults = {name: option.default for name, option in self.options.items()}
        try:
            return self.parse(text, **(defaults | options))
        except ValueError as error:
            raise ValueError(f"{self.name} problem {text!r}: {error}") from None

    def job(
        self,
        problem: Problem,
        target: Target,
        algorithm: str = "auto",
        schedule: Knobs | str | None = None,
        constants: Collection[str] = (),
    ) -> Job:
        """Settle the algorithm and the knobs."""
        nominal = problem.planned()
        able = self._candidates(nominal, algorithm, schedule)
        # The source kernels make no such choices, so "source" goes to one that always suits.
        suited = (
            a for a in able if not a.suits or (not schedule and a.suits(nominal, target, constants))
        )
        chosen = next(suited, able[-1])
        if isinstance(schedule, Knobs):
            knobs = schedule
        else:
            knobs = (chosen.knobs.source if schedule else chosen.knobs.default)(nominal, target)
        knobs.check(nominal, target)
        return Job(chosen, problem.canonical(), knobs, target)

    def _candidates(self, problem: Problem, name: str, schedule: object) -> list[Algorithm]:
        one_of("algorithm", name, dict.fromkeys(["auto", *(a.name for a in self.algorithms)]))
        named = [a for a in self.algorithms if name in ("auto", a.name)]
        if isinstance(schedule, str):
            one_of("schedule", schedule, ("source",))
        elif schedule is not None:
            kinds = " or ".join(dict.fromkeys(a.knobs.__name__ for a in named))
            named = [a for a in named if type(schedule) is a.knobs]
            if not named:
                raise TypeError(f'schedule must be None, "source" or a {kinds}, not {schedule!r}')
        able = [a for a in named if not a.objects_to(problem)]
        if not able:
            raise ValueError(f"algorithm {named[0].name!r} {named[0].objects_to(problem)}")
        return able
