"""What a user asked for, and the one way from there to a job: for calls, builds and generators."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from hlprims.engine import problem_text, records, schedule_text, tuning_log
from hlprims.engine.registry import PRIMITIVES, Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.problems import sizes
from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.runtime import cpu
from hlprims.schedules.custom import Schedule
from hlprims.schedules.targets import TARGETS, Target

COMMON_OPTIONS = {
    "problem": Option("", "the problem, as text"),
    "algorithm": Option("auto", "one of the primitive's algorithms"),
    "schedule": Option("default", schedule_text.FORMS),
    "dynamic": Option((), 'sizes to leave to run time, such as "ih" and "iw", or true for all'),
}
"""What a written description of any primitive may say, beside the primitive's own options."""


@dataclass(frozen=True)
class Recipe:
    """It holds nothing of this machine, so a plan pickles as one."""

    primitive: str
    problem: Problem
    is_in_model: bool = field(default=False, kw_only=True, compare=False)
    """Then its weights come from memory at each call, which the tuner must know."""
    algorithm: str = "auto"
    isa: str | None = None
    schedule: Schedule = None
    pitches: tuple[tuple[str, int], ...] = ()
    """Those of the job, for a model's layer that reads or writes part of a concatenation."""
    planned_at: tuple[tuple[str, int], ...] = ()
    """Run-time sizes for which the kernel is chosen, where they are not the problem's own."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process knows only the primitives that come with hlprims.
        primitive = PRIMITIVES[self.primitive]
        return _restored, (None if primitive.is_built_in else primitive, vars(self))

    @classmethod
    def described(
        cls,
        name: str,
        options: Mapping[str, Any],
        target: Target | None = None,
        folder: Path = Path(),
    ) -> Self:
        """Read a written description, whose keys are the common options and the primitive's.

        Any knobs are for `target`, or for this CPU, and any file lies in `folder`.
        """
        primitive = PRIMITIVES[one_of("op", name, PRIMITIVES)]
        known = {**COMMON_OPTIONS, **primitive.options}
        for key, value in options.items():
            default = known[one_of(f"a key of {name}", key, known)].default
            kind: Any = type(default) if isinstance(default, bool | str) else list[str]
            if key != "schedule":
                records.checked(value, kind | bool if key == "dynamic" else kind, key)
        given: dict[str, Any] = {key: options.get(key, known[key].default) for key in known}
        text, algorithm, schedule, dynamic = map(given.pop, COMMON_OPTIONS)
        if not text:
            raise ValueError("problem is missing")
        problem, said = problem_text.read(primitive, text, given)
        said |= {"algorithm": algorithm} if algorithm != "auto" else {}
        own = said.pop("schedule", None)
        wanted = schedule_text.read(schedule, folder) or own
        recipe = cls(name, sizes.with_dynamic(problem, dynamic), **said)
        return recipe.with_schedule(wanted, primitive.weights, target)

    @property
    def planned_problem(self) -> Problem:
        """The problem for which the rule chooses, and under which the tuning log has winners."""
        return self.problem.resized(dict(self.planned_at)) if self.planned_at else self.problem

    def with_schedule(
        self, wanted: schedule_text.Wanted, constants: Sequence[str], target: Target | None = None
    ) -> Self:
        """Where only some knobs are given, the others are the rule's."""
        if isinstance(wanted, Mapping):
            knobs = replace(self, schedule=None).job(constants, target, reads_log=False).knobs
            for name in wanted:
                one_of(f"a knob of {type(knobs).__name__}", name, asdict(knobs))
            wanted = replace(knobs, **wanted)
        return replace(self, schedule=wanted)

    def job(
        self, constants: Sequence[str] = (), target: Target | None = None, reads_log: bool = True
    ) -> Job:
        """Settle the algorithm and the knobs: for this CPU, unless a target is given."""
        target = target or host_target(cpu.choose_isa(self.isa))
        primitive = PRIMITIVES[self.primitive]
        settle = primitive.job if reads_log else primitive.untuned
        job = settle(self.planned_problem, target, self.algorithm, self.schedule, constants)
        return replace(job, pitches=self.pitches) if self.pitches else job

    def is_tuned(self) -> bool:
        """Whether the tuning log may have a say, which is quicker to tell than what it says."""
        log, target = tuning_log.location(), host_target(cpu.choose_isa(self.isa))
        return bool(tuning_log.winners(log, self.primitive, self.planned_problem, target))


@functools.cache
def host_target(isa: str) -> Target:
    """Return the target with this CPU's caches and memory, if it is of this architecture."""
    target = TARGETS[isa]
    if target.architecture.name != cpu.MACHINE:
        return target
    l1, l2 = cpu.cache_bytes(1) or target.l1_bytes, cpu.cache_bytes(2) or target.l2_bytes
    # From Zen 4 on, one core streams over 30 GB/s from memory, as others do only from L3.
    is_quick = "AMD" in cpu.model() and "avx512f" in cpu.FEATURES
    memory = target.l3_fetch if is_quick else target.memory_fetch
    return replace(target, l1_bytes=l1, l2_bytes=l2, memory_fetch=memory)


def _restored(primitive: Primitive | None, fields: dict[str, Any]) -> Recipe:
    if primitive:
        register(primitive)
    return Recipe(**fields)
