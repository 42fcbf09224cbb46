"""Taking items, by NumPy's own."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from hlprims.problems.take import Take


def take(problem: Take, arrays: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any]]:
    return (arrays["x"].take(arrays["indices"], 1),)
