"""What is explored: a problem given as text, or that of a plan or of a model's layer."""

from dataclasses import replace
from typing import Any, TypeAlias

from hlprims.engine.plans import Plan
from hlprims.engine.recipe import Recipe, host_target
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.job import Job
from hlprims.runtime import cpu
from hlprims.schedules.custom import CustomSchedule, Schedule
from hlprims.schedules.knobs import Knobs

Subject: TypeAlias = Recipe | Plan


def problem(op: str, text: str, **options: Any) -> Recipe:
    """Pose a problem of any primitive or pass. The options are those of a bundle's kernel."""
    return Recipe.described(op, {"problem": text, **options})


def knobs_of(subject: Subject, schedule: Schedule = None, *, isa: str | None = None) -> Knobs:
    """Return the knobs that a schedule comes to, as a start for `dataclasses.replace`."""
    return settled(recipe_of(subject, schedule, isa)).knobs


def recipe_of(subject: Subject, schedule: Schedule = None, isa: str | None = None) -> Recipe:
    recipe = getattr(subject, "_recipe", subject)
    if not isinstance(recipe, Recipe):
        raise TypeError(
            "expected what explore.problem or hp.plan made of a primitive, or one of a model's "
            f"layers, not {subject!r}"
        )
    if recipe.problem.empty:
        raise ValueError(f"{recipe.problem} has nothing to compute")
    schedule = recipe.schedule if schedule is None else schedule
    if callable(schedule) and not isinstance(schedule, type):
        schedule = CustomSchedule(schedule)
    return replace(recipe, schedule=schedule, isa=cpu.choose_isa(isa or recipe.isa))


def settled(recipe: Recipe, may_spill: bool = False) -> Job:
    """Return the job, with weights as constants. The schedule "default" ignores the tuning log."""
    primitive, target = (
        PRIMITIVES[recipe.primitive],
        host_target(recipe.isa or cpu.choose_isa(None)),
    )
    usual = recipe.schedule == "default"
    recipe = replace(recipe, schedule=None) if usual else recipe
    roomy = replace(target, registers=2 * target.registers) if may_spill else target
    job = recipe.job(primitive.weights, roomy, reads_log=not usual)
    return replace(job, target=target.serving(recipe.problem))
