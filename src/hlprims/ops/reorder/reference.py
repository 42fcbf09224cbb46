"""A reorder, which in logical coordinates changes nothing."""

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.reorder import Copy


def reorder(problem: Copy, arrays: Arrays) -> tuple[Array]:
    return (arrays["x"],)
