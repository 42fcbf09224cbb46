"""The registry: all that builds, tests, benchmarks and the command line know of each primitive."""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import tuning_log
from hlprims.generators.digests import digest_of
from hlprims.generators.job import Job
from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.problems.types import BYTES
from hlprims.schedules.custom import CustomNest, CustomSchedule, Schedule
from hlprims.schedules.knobs import Knobs
from hlprims.schedules.targets import Target

Sample = dict[str, NDArray[Any]]
Random: TypeAlias = "np.random.Generator"  # To name it unquoted would import that large package.


@dataclass(frozen=True)
class Option:
    """Something that a problem string cannot say. A flag, or a key in a build's description."""

    default: str | bool | Sequence[str]
    help: str


def small_integers(problem: Problem, rng: Random) -> Sample:
    """Return inputs on which float32 sums are exact, in whatever order they are taken."""
    arrays = {}
    for tensor in problem.inputs:
        # Bytes take their whole range, which the cast wraps for unsigned ones.
        bounds = (-128, 128) if tensor.dtype in BYTES else (-4, 5)
        arrays[tensor.name] = rng.integers(*bounds, tensor.shape, np.int8).astype(tensor.dtype)
    # Scales are powers of two that bring bytes, and sums of their products, to a few dozen.
    terms = problem.flops // (2 * math.prod(problem.outputs[0].shape) or 1)
    for tensor in (t for t in problem.inputs if t.parameters):
        is_weights = tensor in problem.factors[1:]
        shift = 6 + terms.bit_length() // 2 if is_weights else 2
        name, shape = tensor.parameters[0].name, tensor.parameters[0].shape
        arrays[name] = np.asarray(2.0 ** -(shift + rng.integers(0, 2, shape)), np.float32)
    return arrays


@dataclass(frozen=True)
class Primitive:
    name: str
    schedules: tuple[type[Knobs], ...]
    """In order of preference. Several may serve one algorithm."""
    parse: Callable[..., Problem]
    """Makes a problem from its text and a keyword for each option."""
    reference: Callable[[Any, Sample], tuple[NDArray[Any], ...]]
    """Computes the outputs in NumPy, from plain arrays by name."""
    options: Mapping[str, Option] = field(default_factory=dict, hash=False)
    weights: tuple[str, ...] = ()
    """The inputs that are constants in inference, and so in benchmarks."""
    sample: Callable[[Any, Random], Sample] = small_integers
    tolerance: Callable[[Job], float] | None = None
    """Gives the error allowed on a sample, as a share of the largest output. None means exact."""

    @property
    def algorithms(self) -> list[str]:
        return list(dict.fromkeys(kind.algorithm for kind in self.schedules))

    @property
    def is_built_in(self) -> bool:
        return self.reference.__module__.startswith("hlprims.")

    @property
    def _kinds(self) -> Hashable:
        """What tells it from an earlier primitive of its name, which a notebook has replaced."""
        return self.schedules

    def problem(self, text: str, **options: Any) -> Problem:
        for name in options:
            one_of(f"an option of {self.name}", name, self.options)
        defaults = {name: option.default for name, option in self.options.items()}
        try:
            return self.parse(text, **(defaults | options))
        except (TypeError, ValueError) as error:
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

        nominal, target = target.as_run(problem).planned(), target.serving(problem)
        able = self.able(nominal, algorithm, None if isinstance(given, str | None) else kind)
        # A source kernel's blocking, or a user's function, goes to the first general schedule.
        preferred = (
            k
            for k in able
            if k.is_general or (not schedule and k.is_preferred(nominal, target, constants))
        )
        chosen = next(preferred, able[-1])
        if isinstance(given, Knobs):
            knobs, origin = given, "given"
        elif given == "source":
            knobs, origin = chosen.source(nominal, target), "from the source kernel"
        else:
            knobs, origin = chosen.default(nominal, target), "from the default rule"
        if algorithm == "auto" and not schedule:
            knobs = knobs.for_auto(nominal)
        knobs.check(nominal, target)
        nest = CustomNest.of(custom) if custom else None
        return _job(problem, knobs, target, custom=nest, origin="given" if nest else origin)

    def tuned(
        self, usual: Job, problem: Problem, algorithm: str, constants: Collection[str], log: Path
    ) -> Job | None:
        """Return the log's best job for a call that would otherwise get `usual`."""
        packs_once = set(self.weights) & {t.name for t in problem.inputs} <= set(constants)
        latest: dict[str, tuple[float, Job]] = {}
        for entry in tuning_log.winners(log, self.name, problem, usual.target):
            switches = entry.algorithm != usual.algorithm
            if entry.among in latest or (switches and not algorithm == entry.among == "auto"):
                continue
            try:
                job = self.restored(entry, problem, usual.target, algorithm)
            except (TypeError, ValueError) as error:
                warnings.warn(f"{log}: an entry for {problem} is not used: {error}", stacklevel=1)
                continue
            # A logged time leaves out the packing of weights, whose cost may be why the rule chose
            # another algorithm.
            may_lose = switches and job.packings and not job.knobs.is_general
            if packs_once or not may_lose:
                latest[entry.among] = entry.speedup, job
        return max(latest.values(), key=lambda pair: pair[0])[1] if latest else None

    def restored(
        self, entry: tuning_log.Entry, problem: Problem, target: Target, algorithm: str
    ) -> Job:
        """Return the job of a log's entry, or say why it no longer makes one."""
        nominal, target = target.as_run(problem).planned(), target.serving(problem)
        able = {kind.__name__: kind for kind in self.able(nominal, entry.algorithm)}
        chosen = able[one_of("schedule", entry.schedule, able)]
        knobs = entry.restored(chosen, nominal, target)
        if algorithm == "auto":
            knobs = knobs.for_auto(nominal)
        origin = f"from the tuning log ({entry.speedup:.2f}x the default rule's speed)"
        return _job(problem, knobs, target, origin=origin, tuned=True)

    def able(self, problem: Problem, name: str, kind: type | None = None) -> list[type[Knobs]]:
        """Return the schedules of this algorithm, and of this class, that can do the problem."""
        one_of("algorithm", name, ["auto", *self.algorithms])
        named = [k for k in self.schedules if name in ("auto", k.algorithm)]
        if kind and kind not in named:
            raise TypeError(
                'schedule must be None, "source", a function or a '
                f"{' or '.join(k.__name__ for k in named)}, not a {kind.__name__}"
            )
        reasons = {k: k.unsupported_reason(problem) for k in named if kind in (None, k)}
        if all(reasons.values()):
            first, reason = next(iter(reasons.items()))
            raise ValueError(f"algorithm {first.algorithm!r} {reason}")
        return [k for k, reason in reasons.items() if not reason]


PRIMITIVES: dict[str, Primitive] = {}


def register(primitive: Primitive) -> Primitive:
    """Make a primitive known to plans, checks, the tuner and builds. It may replace a user's."""
    if not (
        isinstance(primitive.name, str) and re.fullmatch(r"[a-z]\w*", primitive.name, re.ASCII)
    ):
        raise ValueError(f"a primitive's name must be such as 'max_pool', not {primitive.name!r}")
    if primitive.name in PRIMITIVES and PRIMITIVES[primitive.name].is_built_in:
        raise ValueError(f"hlprims has a primitive named {primitive.name!r}; choose another name")
    kinds = primitive.schedules if isinstance(primitive.schedules, tuple | list) else ()
    if not (kinds and all(isinstance(k, type) and issubclass(k, Knobs) for k in kinds)):
        raise TypeError(f"schedules must be a tuple of classes of Knobs, not {primitive.schedules}")
    if primitive.tolerance is not None and not callable(primitive.tolerance):
        raise TypeError("tolerance must be a function of the job, such as lambda job: 1e-6")
    for kind in kinds:
        if inspect.isabstract(kind):
            raise TypeError(
                f"{kind.__name__} lacks {' and '.join(sorted(kind.__abstractmethods__))}"
            )
        digest_of(kind)  # now, while its files are as they were imported
    PRIMITIVES[primitive.name] = primitive
    return primitive


def _job(problem: Problem, knobs: Knobs, target: Target, **more: Any) -> Job:
    digest = digest_of(type(problem)) + digest_of(type(knobs))
    return Job(problem.canonical(), knobs, target, digest=digest, **more)
