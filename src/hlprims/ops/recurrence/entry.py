"""The steps of a narrow recurrent layer. Only models call it."""

import re

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.ops.recurrence.reference import recurrence
from hlprims.problems.recurrence import Recurrence
from hlprims.schedules.recurrence.knobs import RecurrenceSchedule


def _parse(text: str, cell: str, reverse: bool) -> Recurrence:
    if not (found := re.fullmatch(r"([0-9]+)x([0-9]+)x([0-9]+)", text)):
        raise ValueError("expected STEPSxBATCHxWIDTH, such as 50x1x32")
    steps, batch, width = map(int, found.groups())
    return Recurrence(cell, steps, width, reverse, batch=batch)


def _sample(problem: Recurrence, rng: Random) -> Sample:
    """With larger weights, the steps would amplify each other's rounding."""
    arrays = small_integers(problem, rng)
    return arrays | {"r": arrays["r"] / (4 << problem.width.bit_length() // 2)}


_OPTIONS = {
    "cell": Option("lstm", "lstm or gru"),
    "reverse": Option(False, "start at the last step"),
}
RECURRENCE = register(
    Primitive(
        "recurrence",
        (RecurrenceSchedule,),
        _parse,
        recurrence,
        _OPTIONS,
        weights=("r",),
        sample=_sample,
        tolerance=lambda job: 1e-5,
    )
)
