"""The most arithmetic that one core can do, and the most data that the threads can move."""

import functools

import numpy as np

from hlprims.engine import arrays, memory
from hlprims.engine.plans import Plan
from hlprims.engine.recipe import Recipe, host_target
from hlprims.generators.job import Job
from hlprims.measure.timing import best_times
from hlprims.ops.reorder.entry import between
from hlprims.problems.peak import Peak
from hlprims.runtime.threads import get_num_threads
from hlprims.schedules.peak.knobs import PeakSchedule


@functools.cache
def peak_flops(isa: str, dtype: str = "float32") -> float:
    """Return the floating-point operations a second, measured now."""
    target = host_target(isa)
    vector = target.lanes * 4 // np.dtype(dtype).itemsize
    problem = Peak((target.registers - 2) * vector, 20_000, dtype)
    plan = Plan(Recipe("peak", problem), {}, Job(problem, PeakSchedule(), target))
    x = np.full(problem.width, 0.5, dtype)
    (seconds,) = best_times([functools.partial(plan, x, out=x.copy())], 0.2, settle=False)
    return problem.flops / seconds


def bandwidth(isa: str, footprint: int) -> float:
    """Return the bytes read and written a second by a copy that touches about so many bytes."""
    size = min(max(footprint, 1 << 15), 1 << 28)
    dropped = max(size.bit_length() - 3, 15)  # Three bits tell the caches apart well enough.
    return _bandwidth(isa, size >> dropped << dropped, get_num_threads())


@functools.cache
def _bandwidth(isa: str, footprint: int, _threads: int) -> float:
    copy = between((footprint >> 15, 1, 4096), "plain", "plain", "float32")
    plan = Plan(Recipe("reorder", copy, isa=isa), {})
    x, y = (memory.allocator(copy.outputs[0])() for _ in range(2))
    arrays.storage_of(x).fill(1)
    (seconds,) = best_times([functools.partial(plan, x, out=y)], 0.05, settle=False)
    return footprint / seconds
