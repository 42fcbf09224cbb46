"""Taking items, by NumPy's own."""

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.take import Take


def take(problem: Take, arrays: Arrays) -> tuple[Array]:
    return (arrays["x"].take(arrays["indices"], 1),)
