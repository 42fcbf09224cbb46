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


def with_last_place(tolerance: Callable[[Job], float]) -> Callable[[Job], float]:
    """Widen a tolerance for a narrow result, which any error at all may tip by one step."""

    @functools.wraps(tolerance)
    def widened(job: Job) -> float:
        allowed, result = tolerance(job), job.problem.outputs[0]
        # After a post-op that squeezes the values, the largest byte may be as small as 16.
        step = 2**-4 if result.quantization else 2**-7 * (result.dtype == "bfloat16")
        return allowed and allowed + step

    return widened


def rounding(job: Job) -> float:
    """Allow a sum of rounded terms a few float32 errors, which may tip a bfloat16 by one step."""
    return 1e-6 if job.problem.outputs[0].dtype == "float32" else 2**-7
