"""Options that the entries of several primitives share."""

import functools
from collections.abc import Callable

from hlprims.engine.registry import Option
from hlprims.generators.job import Job
from hlprims.problems.tensor import LAYOUTS
from hlprims.problems.types import SCALES as SCALE_KINDS

LAYOUT = Option("channels_last", f"the layout of the activations: {', '.join(LAYOUTS)}")
POST = Option((), 'a post-op, such as "relu", "clip(0,6)" or "add"; repeat it for a chain')
SCALES = Option(
    "", f"quantise 8-bit data, with these scales for the weights: {', '.join(SCALE_KINDS)}"
)
DTYPE = Option("float32", "float32 or bfloat16")
PRECISION = Option("float32", "the type in which float32 is multiplied, such as int16")


def with_last_place(tolerance: Callable[[Job], float]) -> Callable[[Job], float]:
    """Widen a tolerance for a narrow result, which any error at all may tip by one step."""

    @functools.wraps(tolerance)
    def widened(job: Job) -> float:
        allowed, result = tolerance(job), job.problem.outputs[0]
        # After a post-op that squeezes the values, the largest byte may be as small as 16.
        step = 2**-4 if result.quantization else 2**-7 * (result.dtype == "bfloat16")
        return allowed and allowed + step

    return widened


def in_integers(job: Job, terms: int, gain: float = 1) -> float:
    """Allow for floats that are rounded to integers, in sums whose error grows by `gain`.

    A sample's numbers have a mean square of 7. A sum is then off by about 1e-5 x 7 `terms` in
    int16, and is itself about 7 times their root, unless a post-op squeezes it.
    """
    error = 6e-5 * terms if job.problem.rounded_to == "int16" else 2e-2 * terms**0.5
    is_linear = all(op.name in ("add", "sub", "sum") for op in getattr(job.problem, "post", ()))
    return float(gain * error * (terms**-0.5 if is_linear else 7))


def rounding(job: Job) -> float:
    """Allow a sum of rounded terms a few float32 errors, which may tip a bfloat16 by one step."""
    return 1e-6 if job.problem.outputs[0].dtype == "float32" else 2**-7
