"""Max and average pooling."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.pool import DIVISORS, AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, Pool
from hlprims.references import pool as references
from hlprims.registry.conv import LAYOUT
from hlprims.registry.job import Algorithm, Job
from hlprims.registry.primitive import Option, Primitive, small_integers
from hlprims.schedules.knobs.pool import PoolSchedule

DTYPE = Option("float32", "float32 or bfloat16")

_OPTIONS = {
    "layout": LAYOUT,
    "dtype": DTYPE,
    "ceil_mode": Option(False, "let a last window hang over the end of the padding"),
}
_AVERAGE_OPTIONS = _OPTIONS | {"divisor": Option(DIVISORS[0], ", ".join(DIVISORS))}


def rounding(job: Job) -> float:
    """Allow a sum of rounded terms a few float32 errors, which may tip a bfloat16 by one step."""
    return 1e-6 if job.problem.outputs[0].dtype == "float32" else 2**-7


def _with_real_indices(pool: MaxPoolBackward, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    """Return a gradient, the indices of a forward pass, and the input that it had."""
    forward = MaxPool(pool.channels, pool.window, indices=pool.indices, batch=pool.batch)
    arrays = small_integers(replace(forward, dtype=pool.dtype), rng) | small_integers(pool, rng)
    return arrays | {"indices": references.max_pool(forward, arrays)[1]}


def _primitive(
    name: str, problem: type[Pool], options: dict[str, Option], **more: Any
) -> Primitive:
    algorithm = Algorithm("direct", f"pool.{name}", "pool.pool", PoolSchedule)
    return Primitive(name, (algorithm,), problem.parse, options, getattr(references, name), **more)


MAX_POOL = _primitive(
    "max_pool",
    MaxPool,
    _OPTIONS | {"indices": Option("", "also find each maximum's place in its plane or window")},
)
MAX_POOL_BACKWARD = _primitive(
    "max_pool_backward",
    MaxPoolBackward,
    _OPTIONS | {"indices": Option("window", "the form of the indices: plane or window")},
    sample=_with_real_indices,
)
AVG_POOL = _primitive("avg_pool", AvgPool, _AVERAGE_OPTIONS)
AVG_POOL_BACKWARD = _primitive(
    "avg_pool_backward", AvgPoolBackward, _AVERAGE_OPTIONS, tolerance=rounding
)
