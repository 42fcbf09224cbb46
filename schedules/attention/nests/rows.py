"""The loop nest of attention for a few queries.

parallel for each head, and query
    for each block of keys that it can see
        for each few keys: their dot products, with vectors along the head
        the largest score, the powers and their sum, with vectors along the keys
        for each key: add its value times its power, with vectors along the head
"""

import math

import halide as hl

from hlprims.algorithms.attention import AttentionStages, attention
from hlprims.algorithms.base import Inputs
from hlprims.algorithms.forms.key_blocks import Blocked, d, i, j
from hlprims.problems.attention import Attention
from hlprims.problems.tensor import round_up
from hlprims.schedules import loops
from hlprims.schedules.attention.rows import AttentionRowSchedule
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import FILL, GUARD, ROUND_UP, Output, task
from hlprims.schedules.targets import Target

lane, vector, tile = hl.vars("lane vector tile")


def read(
    inputs: Inputs, knobs: AttentionRowSchedule, problem: Attention, target: Target
) -> Blocked:
    block = round_up(knobs.block, math.lcm(knobs.keys, target.lanes))
    return Blocked(**vars(inputs), queries=1, keys=block)


def nest(
    stages: AttentionStages,
    outputs: list[Output],
    knobs: AttentionRowSchedule,
    problem: Attention,
    target: Target,
) -> None:
    out, lanes, within = outputs[0].func, target.lanes, hl.RVar("within")
    loops.parallelize(
        out.split(d, d, lane, lanes, GUARD).vectorize(lane), [lane, d], [i, *stages.stack]
    )
    stages.query.compute_at(out, task).vectorize(d, lanes, FILL)
    # Where their count is free, Halide cannot see that a task has one query, and strides by it.
    for func in (stages.query, stages.state):
        func.bound_extent(i, 1)

    def by_vectors(stage: hl.Func | hl.Stage) -> None:
        stage.split(d, tile, vector, knobs.vectors * lanes, ROUND_UP).split(
            vector, vector, lane, lanes
        )
        stage.vectorize(lane).unroll(vector)

    state, each_block = stages.state.compute_at(out, task), hl.LoopLevel(out, task)
    by_vectors(state)
    if state.has_update_definition():
        by_vectors(state.update())
        state.update().reorder(lane, vector, tile, *state.rvars())
        each_block = hl.LoopLevel(state, state.rvars()[0])
    weighted = stages.weighted.compute_at(state, tile)
    for stage in (weighted, weighted.update()):
        stage.split(d, vector, lane, lanes).vectorize(lane).unroll(vector)
    weighted.update().reorder(lane, vector, *weighted.rvars())

    stages.scores.compute_at(each_block).split(j, tile, j, knobs.keys, ROUND_UP).vectorize(j)
    products, (term,) = stages.products.compute_at(stages.scores, tile), stages.products.rvars()
    partial = products.update().split(term, term, within, lanes, GUARD).rfactor(within, lane)
    # Adding the lanes of all the keys together takes a third of the shuffles.
    products.vectorize(j).update().atomic().reorder(within, j).vectorize(within).vectorize(j)
    partial.compute_at(stages.scores, tile).reorder_storage(lane, j).vectorize(lane).unroll(j)
    partial.update().reorder(lane, j, term).vectorize(lane).unroll(j)

    stages.powers.compute_at(each_block).vectorize(j, lanes, ROUND_UP)
    for func in (stages.top, stages.total):
        func.compute_at(each_block).update().atomic().vectorize(func.rvars()[0], 2 * lanes, GUARD)


DEFINITION = Definition(attention, nest, read)
