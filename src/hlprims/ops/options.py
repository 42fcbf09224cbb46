"""Options that the entries of several primitives share."""

from hlprims.engine.registry import Option
from hlprims.generators.job import Job
from hlprims.problems.tensor import LAYOUTS

LAYOUT = Option("channels_last", f"the layout of the activations: {', '.join(LAYOUTS)}")
POST = Option((), 'a post-op, such as "relu", "clip(0,6)" or "add"; repeat it for a chain')
DTYPE = Option("float32", "float32 or bfloat16")


def rounding(job: Job) -> float:
    """Allow a sum of rounded terms a few float32 errors, which may tip a bfloat16 by one step."""
    return 1e-6 if job.problem.outputs[0].dtype == "float32" else 2**-7
