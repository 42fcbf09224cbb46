"""A reorder, which in logical coordinates changes nothing."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from hlprims.problems.reorder import Copy


def reorder(problem: Copy, arrays: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any]]:
    return (arrays["x"],)
