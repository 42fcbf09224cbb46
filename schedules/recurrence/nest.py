"""The loop nest of a narrow recurrent layer.

parallel for each sequence of the batch
    for each step, and each few vectors of units: sum the gates in registers, and apply the cell
    copy the states to the result
"""

import halide as hl

from hlprims.algorithms.base import c, n
from hlprims.algorithms.recurrence import RecurrenceStages, recurrence, state, t
from hlprims.problems.recurrence import Recurrence
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import GUARD, Output, task
from hlprims.schedules.recurrence.knobs import RecurrenceSchedule
from hlprims.schedules.targets import Target


def nest(
    stages: RecurrenceStages,
    outputs: list[Output],
    knobs: RecurrenceSchedule,
    problem: Recurrence,
    target: Target,
) -> None:
    store, lane = outputs[0].func, hl.Var("lane")
    lanes = min(knobs.vectors * target.lanes, problem.width)
    store.split(c, c, lane, lanes, GUARD).vectorize(lane).unroll(c).unroll(state)
    loops.parallelize(store, [lane, c, state, t], [n])

    states = stages.states.compute_at(store, task)
    states.update(0).vectorize(c, lanes, GUARD)
    states.update(1).allow_race_conditions().vectorize(stages.units, lanes, GUARD)


DEFINITION = Definition(recurrence, nest)
