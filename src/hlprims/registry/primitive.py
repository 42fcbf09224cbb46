"""A registry entry: all that builds, tests, benchmarks and the command line know of a primitive."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.registry import tuning_log
from hlprims.registry.job import Algorithm, Job
from hlprims.schedules.knobs.base import Knobs
from hlprims.schedules.knobs.custom import CustomNest, CustomSchedule, Schedule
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
        schedule: Schedule = None,
        constants: Collection[str] = (),
    ) -> Job:
        """Settle the algorithm and the knobs. If no schedule is given, the tuning log has a say."""
        usual = self.untuned(problem, target, algorithm, schedule, constants)
        if schedule is not None:
            return usual
        return self.tuned(usual, problem, algorithm, constants, tuning_log.location()) or usual

    def untuned(
        self,
        problem: Problem,
        target: Target,
        algorithm: str = "auto",
        schedule: Schedule = None,
        constants: Collection[str] = (),
    ) -> Job:
        if callable(schedule) and not isinstance(schedule, type):
            schedule = CustomSchedule(schedule)
        custom = schedule if isinstance(schedule, CustomSchedule) else None
        given = custom.knobs if custom else schedule
        kind = given if custom and isinstance(given, type) else type(given)
        if isinstance(given, str):
            one_of("schedule", given, ("source",))

        nominal = problem.planned()
        able = self.able(nominal, algorithm, None if isinstance(given, str | None) else kind)
        # Neither a source kernel nor a user's function makes such choices, so they go to an
        # algorithm that always suits.
        suited = (
            a for a in able if not a.suits or (not schedule and a.suits(nominal, target, constants))
        )
        chosen = next(suited, able[-1])
        if isinstance(given, Knobs):
            knobs, origin = given, "given"
        elif given == "source":
            knobs, origin = chosen.knobs.source(nominal, target), "from the source kernel"
        else:
            knobs, origin = chosen.knobs.default(nominal, target), "from the default rule"
        knobs.check(nominal, target)
        nest = CustomNest.of(custom) if custom else None
        return Job(chosen, problem.canonical(), knobs, target, nest, "given" if nest else origin)

    def tuned(
        self, usual: Job, problem: Problem, algorithm: str, constants: Collection[str], log: Path
    ) -> Job | None:
        """Return the log's best job for a call that would otherwise get `usual`."""
        packs_once = set(self.weights) & {t.name for t in problem.inputs} <= set(constants)
        latest: dict[str, tuple[float, Job]] = {}
        for entry in tuning_log.winners(log, self.name, problem, usual.target):
            switches = entry.algorithm != usual.algorithm.name
            if entry.among in latest or (switches and not algorithm == entry.among == "auto"):
                continue
            try:
                job = self.restored(entry, problem, usual.target)
            except (TypeError, ValueError) as error:
                warnings.warn(f"{log}: an entry for {problem} is not used: {error}", stacklevel=1)
                continue
            # Its time leaves out the packing of weights, which may be why the rule passed it over.
            if packs_once or not (switches and job.algorithm.suits and job.packings):
                latest[entry.among] = entry.speedup, job
        return max(latest.values(), key=lambda pair: pair[0])[1] if latest else None

    def restored(self, entry: tuning_log.Entry, problem: Problem, target: Target) -> Job:
        """Return the job of a log's entry, or say why it no longer makes one."""
        nominal = problem.planned()
        able = {a.knobs.__name__: a for a in self.able(nominal, entry.algorithm)[::-1]}
        chosen = able[one_of("schedule", entry.schedule, able)]
        knobs = entry.restored(chosen.knobs, nominal, target)
        origin = f"from the tuning log ({entry.speedup:.2f}x the default rule's speed)"
        return Job(chosen, problem.canonical(), knobs, target, origin=origin, tuned=True)

    def able(self, problem: Problem, name: str, kind: type | None = None) -> list[Algorithm]:
        """Return the algorithms of this name, and with such knobs, that can do the problem."""
        one_of("algorithm", name, dict.fromkeys(["auto", *(a.name for a in self.algorithms)]))
        named = [a for a in self.algorithms if name in ("auto", a.name)]
        if kind:
            kinds = " or ".join(dict.fromkeys(a.knobs.__name__ for a in named))
            named = [a for a in named if a.knobs is kind]
            if not named:
                raise TypeError(
                    f'schedule must be None, "source", a function or a {kinds}, '
                    f"not a {kind.__name__}"
                )
        able = [a for a in named if not a.objects_to(problem)]
        if not able:
            raise ValueError(f"algorithm {named[0].name!r} {named[0].objects_to(problem)}")
        return able
