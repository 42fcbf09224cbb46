"""The steps of a narrow recurrent layer."""

from collections.abc import Mapping
from typing import Any

from hlprims.engine.arrays import Array, dtype_of
from hlprims.engine.requests import Request, primitive
from hlprims.ops.recurrence.entry import RECURRENCE
from hlprims.problems import guards
from hlprims.problems.recurrence import Recurrence


@primitive
def recurrence(
    shares: Any, r: Any, h: Any, other: Any, *, cell: str, is_reversed: bool, out: Any = None
) -> Request:
    """Return the states after each step. `other` is an LSTM's first c, or a GRU's bias."""
    arrays = {"shares": shares, "r": r, "h": h, "c" if cell == "lstm" else "bias": other}
    return Request(RECURRENCE, _describe, arrays, (cell, is_reversed), out, None, None)


def _describe(arrays: Mapping[str, Array], cell: str, is_reversed: bool) -> Recurrence:
    steps, batch, _ = arrays["shares"].shape
    problem = Recurrence(cell, steps, arrays["r"].shape[0], is_reversed, batch=batch)
    for tensor in problem.inputs:
        dtype_of(tensor.name, given := arrays[tensor.name], ["float32"])
        if not guards.agree(given.shape, tensor.shape):
            raise ValueError(f"{tensor.name} must have shape {tensor.shape}, not {given.shape}")
    return problem
