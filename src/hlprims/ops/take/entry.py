"""Taking items by their indices. Only models call it."""

import re

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.ops.take.reference import take
from hlprims.problems.checks import one_of
from hlprims.problems.scalar import DTYPES
from hlprims.problems.take import Take
from hlprims.schedules.take.knobs import TakeSchedule


def _parse(text: str, dtype: str) -> Take:
    if not (found := re.fullmatch(r"([0-9]+)x([0-9]+)x([0-9]+):([0-9]+)", text)):
        raise ValueError("expected OUTERxITEMSxINNER:INDICES, such as 1x30522x768:128")
    outer, items, inner, count = map(int, found.groups())
    return Take(items, inner, count, one_of("dtype", dtype, DTYPES), batch=outer)


def _sample(problem: Take, rng: Random) -> Sample:
    indices = rng.integers(-problem.items, problem.items, problem.count)
    return small_integers(problem, rng) | {"indices": indices.astype(problem.index_type)}


_OPTIONS = {"dtype": Option("float32", "the type of the items")}
TAKE = register(Primitive("take", (TakeSchedule,), _parse, take, _OPTIONS, sample=_sample))
