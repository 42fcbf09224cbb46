"""Which kernel a plain function runs: one for the call's sizes at first, and then one for any."""

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from hlprims.engine.plans import Plan
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.job import Job
from hlprims.problems import sizes
from hlprims.problems.fusion import Fusion
from hlprims.runtime import cpu

MAX_KERNELS = 4
"""What is compiled for one layer over all sizes, weight packing included."""
USUAL_SIZE = 256
"""A primitive that plans for sizes near those of its example gets this one for all."""


@dataclass
class _Layer:
    """What is known of a layer, which is all of a call but its sizes."""

    kernels: set[Job] = field(default_factory=set)
    specialised: set[Hashable] = field(default_factory=set)
    """The sizes that have kernels of their own."""
    general: dict[Hashable, Plan] = field(default_factory=dict)
    """The plans for all other sizes, by the sizes that their rule plans for."""


def plan_for(recipe: Recipe) -> Plan:
    if _follows_a_rule(recipe):
        with contextlib.suppress(ValueError):  # The algorithm may need its sizes beforehand.
            if general := _general_plan(recipe):
                return general
    return Plan(recipe, {})


def _follows_a_rule(recipe: Recipe) -> bool:
    """A schedule that was given or tuned is for these sizes, also that of a fused layer."""
    fused = recipe.problem.layers if isinstance(recipe.problem, Fusion) else ()
    parts = (Recipe(k.op, k.problem, k.algorithm, recipe.isa, k.schedule) for k in fused)
    return all(isinstance(k.schedule, str | None) and not k.is_tuned() for k in (recipe, *parts))


@functools.lru_cache(maxsize=512)
def _layer_of(standard: Recipe, _kinds: Hashable) -> _Layer:
    return _Layer()


def _general_plan(recipe: Recipe) -> Plan | None:
    """Return a plan on the layer's kernel for any size, unless this size gets one of its own."""
    problem, isa = recipe.problem.with_dynamic_sizes(), cpu.choose_isa(recipe.isa)
    general, examples = replace(recipe, problem=problem, isa=isa), sizes.examples(problem)
    standard = replace(general, problem=sizes.standardized(problem))
    layer = _layer_of(standard, PRIMITIVES[recipe.primitive]._kinds)
    typical = tuple(problem.typical_sizes().values())
    own = (typical, *(examples.get(k) for k in problem.dynamic if k not in recipe.problem.dynamic))
    if own in layer.specialised:
        return None
    if typical not in layer.general:
        kernels = layer.kernels | _kernels_of(recipe.job())
        has_room = not layer.kernels or kernels == layer.kernels
        if not has_room:
            fallback = _job_for_any_size(general)
            has_room = len(kernels | _kernels_of(fallback)) <= MAX_KERNELS
        if has_room:
            layer.kernels = kernels
            layer.specialised.add(own)
            return None
        layer.general[typical] = Plan(general, {}, fallback)
    return layer.general[typical]._at(general)


def _job_for_any_size(general: Recipe) -> Job:
    """One kernel serves, unless these sizes need another loop nest, as a lone row does."""
    if isinstance(general.problem, Fusion):
        return general.job()  # Its nominal form has lost the algorithms that its layers ask for.
    problem = general.problem.nominal()
    with contextlib.suppress(ValueError):
        problem = problem.resized(dict.fromkeys(problem.dynamic, USUAL_SIZE)).nominal()
    usual, fitting = replace(general, problem=problem).job(), general.job()
    return usual if type(usual.knobs) is type(fitting.knobs) else fitting


def _kernels_of(job: Job) -> frozenset[Job]:
    return frozenset(part.nominal() for part in job.with_packings())
