"""The most arithmetic that one core can do."""

import functools

import numpy as np

from hlprims import kernels
from hlprims.measure.timing import best_times
from hlprims.plans import Plan, Recipe
from hlprims.problems.peak import Peak
from hlprims.registry.job import Algorithm, Job
from hlprims.schedules.knobs.base import Fixed

_CHAINS = Algorithm("peak", "peak.peak", "peak.peak", Fixed)


@functools.cache
def peak_flops(isa: str, dtype: str = "float32") -> float:
    """Return the floating-point operations a second, measured now."""
    target = kernels.host_target(isa)
    vector = target.lanes * 4 // np.dtype(dtype).itemsize
    problem = Peak((target.registers - 2) * vector, 20_000, dtype)
    plan = Plan(Recipe("peak", problem), {}, Job(_CHAINS, problem, Fixed(), target))
    x = np.full(problem.width, 0.5, dtype)
    (seconds,) = best_times([functools.partial(plan, x, out=x.copy())], 0.2, settle=False)
    return problem.flops / seconds
