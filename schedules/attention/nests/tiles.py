"""The loop nest of attention with vectors across the queries.

    parallel for each head, and band of queries
        transpose the band
        for each block of keys that it can see
            for each tile: keys x vectors multiply-adds in registers, then the mask
            each query's largest score, the powers and their sum
            for each tile: values x vectors multiply-adds in registers, then the merger
        divide, transpose and store

Each lane is a query, so the softmax needs no step across lanes.
"""

import halide as hl

from hlprims.algorithms.attention import AttentionStages, Blocked, attention, band, d, i, j
from hlprims.algorithms.base import Inputs
from hlprims.problems.attention import Attention
from hlprims.schedules import loops, microkernel
from hlprims.schedules.attention.tiles import AttentionSchedule
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import GUARD, ROUND_UP, Output, task
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

lane, vector, line, i_tile, tile = hl.vars("lane vector line i_tile tile")


def read(inputs: Inputs, knobs: AttentionSchedule, problem: Attention, target: Target) -> Blocked:
    return Blocked(**vars(inputs), queries=knobs.queries(target), keys=knobs.block_size())


def nest(
    stages: AttentionStages,
    outputs: list[Output],
    knobs: AttentionSchedule,
    problem: Attention,
    target: Target,
) -> None:
    out, lanes, queries = outputs[0].func, target.lanes, knobs.queries(target)
    side = loops.square_side(target)
    out.split(i, band, i, queries, GUARD).split(i, i, line, side, GUARD)
    out.split(d, d, lane, side, GUARD).vectorize(lane).unroll(line)
    loops.parallelize(out, [lane, line, d, i], [band, *stages.stack])
    square = stages.output.compute_at(out, d).bound_storage(i, side).bound_storage(d, side)
    square.vectorize(i, side, ROUND_UP).unroll(d, side, GUARD)
    _transposed(stages.query, d, target).compute_at(out, task)

    def tiled(stage: hl.Func | hl.Stage, axis: hl.Var, count: int) -> None:
        stage.split(i, i_tile, vector, knobs.vectors * lanes, ROUND_UP).split(
            vector, vector, lane, lanes
        )
        stage.split(axis, tile, line, count, ROUND_UP).reorder(lane, vector, line, i_tile, tile)
        loops.unroll(stage.vectorize(lane), vector, line)

    def multiply(sums: hl.Func, host: hl.Func, axis: hl.Var, count: int) -> None:
        shape = Tile(count, knobs.vectors)
        unroll = shape.unroll(target.gemm.unroll, target) if axis is j else 1
        sums.compute_at(host, i_tile)
        microkernel.schedule(
            sums, shape, lanes, vectors=i, broadcasts=[axis], steps=sums.rvars(), unroll=unroll
        )

    state = stages.state.compute_at(out, task)
    if state.has_update_definition():
        tiled(state.vectorize(i, lanes, ROUND_UP).update(), d, knobs.values)
        state.update().reorder(lane, vector, line, i_tile, tile, *state.rvars())
        each_block = hl.LoopLevel(state, state.rvars()[0])
    else:
        tiled(state, d, knobs.values)
        each_block = hl.LoopLevel(out, task)
    multiply(stages.weighted, state, d, knobs.values)

    tiled(stages.scores.compute_at(each_block), j, knobs.keys)
    multiply(stages.products, stages.scores, j, knobs.keys)
    stages.powers.compute_at(each_block).vectorize(i, knobs.vectors * lanes, ROUND_UP)
    for func in (stages.top, stages.total):
        func.compute_at(each_block).vectorize(i, lanes, ROUND_UP)
        func.update().reorder(i, *func.rvars()).vectorize(i, knobs.vectors * lanes, ROUND_UP)
    if stages.mask and problem.mask and problem.mask.label(len(problem.mask.shape) - 2):
        _transposed(stages.mask, j, target).compute_at(each_block)
    for func in (stages.key, stages.value) * knobs.copy:
        func.compute_at(each_block).vectorize(d, lanes, GUARD)


def _transposed(source: hl.Func, along: hl.Var, target: Target) -> hl.Func:
    copy, side = source.in_(), loops.square_side(target)
    copy.split(i, i, lane, side, ROUND_UP).split(along, along, line, side, GUARD).reorder(
        lane, line, along, i
    )
    source.compute_at(copy.vectorize(lane).unroll(line), along).reorder_storage(along, i).reorder(
        along, i
    )
    source.bound_storage(along, side).vectorize(along, side, GUARD).unroll(i)
    return copy


DEFINITION = Definition(attention, nest, read)
