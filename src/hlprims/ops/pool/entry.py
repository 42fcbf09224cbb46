"""Max and average pooling."""

from dataclasses import replace
from typing import Any

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.ops.options import DTYPE, LAYOUT, rounding
from hlprims.ops.pool import reference as references
from hlprims.problems.pool import DIVISORS, AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, Pool
from hlprims.schedules.pool.direct import DirectPoolSchedule
from hlprims.schedules.pool.scatter import ScatterSchedule
from hlprims.schedules.pool.windows import PoolSchedule

_OPTIONS = {
    "layout": LAYOUT,
    "dtype": DTYPE,
    "ceil_mode": Option(False, "let a last window hang over the end of the padding"),
}
_FORWARD = {"dtype": Option("float32", "float32 or bfloat16, or quantised uint8 or int8")}
_AVERAGE_OPTIONS = _OPTIONS | {"divisor": Option(DIVISORS[0], ", ".join(DIVISORS))}


def _with_real_indices(pool: MaxPoolBackward, rng: Random) -> Sample:
    """Return a gradient, the indices of a forward pass, and the input that it had."""
    forward = MaxPool(pool.channels, pool.window, indices=pool.indices, batch=pool.batch)
    arrays = small_integers(replace(forward, dtype=pool.dtype), rng) | small_integers(pool, rng)
    return arrays | {"indices": references.max_pool(forward, arrays)[1]}


def _primitive(
    name: str, problem: type[Pool], options: dict[str, Option], **more: Any
) -> Primitive:
    reference = getattr(references, name)
    scatter = (ScatterSchedule,) if problem is MaxPoolBackward else ()
    schedules = (*scatter, PoolSchedule, DirectPoolSchedule)
    return register(Primitive(name, schedules, problem.parse, reference, options, **more))


MAX_POOL = _primitive(
    "max_pool",
    MaxPool,
    _OPTIONS
    | _FORWARD
    | {"indices": Option("", "also find each maximum's place in its plane or window")},
)
MAX_POOL_BACKWARD = _primitive(
    "max_pool_backward",
    MaxPoolBackward,
    _OPTIONS | {"indices": Option("window", "the form of the indices: plane or window")},
    sample=_with_real_indices,
)
AVG_POOL = _primitive("avg_pool", AvgPool, _AVERAGE_OPTIONS | _FORWARD)
AVG_POOL_BACKWARD = _primitive(
    "avg_pool_backward", AvgPoolBackward, _AVERAGE_OPTIONS, tolerance=rounding
)
