"""What a reader of some timings wants to see beside them: the machine, and the algorithm."""

import inspect
from typing import NamedTuple

from hlprims.explore.subjects import Subject, recipe_of, settled
from hlprims.generators.importing import import_halide
from hlprims.generators.job import FusedJob
from hlprims.runtime import cpu
from hlprims.schedules.custom import Schedule


class Machine(NamedTuple):
    model: str
    isas: tuple[str, ...]
    """The targets that it can run, from "generic" to the newest."""

    def __str__(self) -> str:
        return f"{self.model}, up to {self.isas[-1]}"


def machine() -> Machine:
    return Machine(cpu.model(), cpu.usable_isas())


def algorithm_of(subject: Subject, schedule: Schedule = None, *, isa: str | None = None) -> str:
    """Return the source of the Halide algorithm that a schedule runs, or of each fused layer's."""
    import_halide()
    job = settled(recipe_of(subject, schedule, isa))
    jobs = job.layers if isinstance(job, FusedJob) else (job,)
    return "\n\n".join(inspect.getsource(j.knobs.definition(j.problem).algorithm) for j in jobs)
