"""Small steps that the loop nests are made of."""

import functools
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import halide as hl

from hlprims.algorithms.base import c
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor, ceil_div
from hlprims.schedules.targets import Target

GUARD = hl.TailStrategy.GuardWithIf
"""The tail for an output. Shifting inwards would write twice, which is wrong in place."""
ROUND_UP = hl.TailStrategy.RoundUp
SHIFT = hl.TailStrategy.ShiftInwards
FILL = hl.TailStrategy.PredicateLoads
"""The tail that stores a whole vector of scratch. LLVM drops the mask of a load from the stack, so
a guarded reader would compute on lanes that were never written."""

Loop: TypeAlias = hl.Var | hl.RVar

task = hl.Var("task")
is_nested = ContextVar("is_nested", default=False)
"""Whether the nest lies within a task of another layer's, and so runs on one thread."""


@dataclass(frozen=True)
class Output:
    """The Func that writes a tensor. It has a loop for each digit of the tensor's layout."""

    func: hl.Func
    tensor: Tensor
    digits: Mapping[str, list[hl.Var]]
    """The loops that make up each of the result's coordinates, innermost first. The first has the
    coordinate's own name."""

    @property
    def channel_block(self) -> int | None:
        return CHANNEL_BLOCKS.get(str(self.tensor.layout))


def tile_channels(out: Output, channels: int, lanes: int) -> tuple[list[hl.Var], hl.Var]:
    """Cut the channels of a batch of feature maps into tiles of vectors, whatever their layout.

    Return the loops within a tile, innermost first, and the loop over tiles. The first is
    vectorised. A tile of blocked data is whole blocks, or an even part of one.
    """
    lane, vector, block, tile = hl.vars("lane vector block c_tile")
    func, size = out.func, out.channel_block
    if not size:
        func.split(c, vector, lane, lanes, GUARD).vectorize(lane)
        func.split(vector, tile, vector, channels // lanes, GUARD)
        return [lane, vector], tile
    blocks = out.digits[c.name()][1]
    func.split(c, vector, lane, min(lanes, size)).vectorize(lane)
    if channels < size:
        func.split(vector, block, vector, max(channels // lanes, 1)).fuse(block, blocks, tile)
        return [lane, vector], tile
    func.split(blocks, tile, block, channels // size, GUARD)
    return [lane, vector, block], tile


def split_band(func: hl.Func, loop: hl.Var, size: int, extent: int | None) -> list[hl.Var]:
    """Leave at most `size` iterations in `loop`, and return the new loop around it, if any.

    A loop that is left whole keeps its constant bounds. `extent` is None if it is not known yet.
    """
    if extent is not None and size >= extent:
        return []
    band = hl.Var(f"{loop.name()}_band")
    func.split(loop, band, loop, size, GUARD)
    return [band]


def parallelize(func: hl.Func | hl.Stage, inner: Sequence[Loop], outer: Sequence[hl.Var]) -> None:
    """Nest the loops, innermost first, and make the outer ones one parallel loop named `task`."""
    func.reorder(*inner, *outer)
    if is_nested.get():
        # Halide overestimates what a fused loop reads, if its extents vary from band to band.
        func.rename(outer[0], task)
        return

    def fuse(inside: hl.Var, outside: hl.Var) -> hl.Var:
        func.fuse(inside, outside, inside)
        return inside

    func.rename(functools.reduce(fuse, outer), task).parallel(task)


def unroll(stage: hl.Func | hl.Stage, *loops: Loop) -> None:
    for loop in loops:
        stage.unroll(loop)


def whole_tiles(func: hl.Func, *sides: tuple[hl.Var, int]) -> hl.Func:
    """Have what `func` reads computed for whole tiles of these sizes, and its own start too.

    Where a last tile overhangs, Halide allocates what it reads but does not fill it. That memory
    may hold denormals, on which Intel's multiplications take a hundred times as long.
    """
    for axis, size in sides:
        func.align_extent(axis, size)
    return func


def separate_ends(stage: hl.Func | hl.Stage, loop: Loop, extent: int | None) -> None:
    """Give a loop's first and last iterations their own code. `extent` may be unknown yet."""
    if extent and extent <= 3:
        stage.unroll(loop)
    else:
        stage.partition(loop, hl.Partition.Auto)


def transposed(
    source: hl.Func, dense: hl.Var, along: hl.Var, target: Target, tail: hl.TailStrategy = ROUND_UP
) -> hl.Func:
    """Return a copy of `source` that is written along `dense`, from an input that runs `along`.

    It moves whole squares through registers, so `source` must be safe to read past its end.
    """
    copy, side, (lane, line) = source.in_(), square_side(target), hl.vars("lane line")
    copy.split(dense, dense, lane, side, tail).split(along, along, line, side, ROUND_UP)
    others = (axis for axis in source.args() if axis.name() not in (dense.name(), along.name()))
    copy.reorder(lane, line, along, dense, *others).vectorize(lane).unroll(line)
    source.compute_at(copy, along).reorder_storage(along, dense).reorder(along, dense)
    source.bound_extent(along, side).bound_extent(dense, side).vectorize(along).unroll(dense)
    return copy


def by_squares(
    source: hl.Func, reader: hl.Func, level: hl.Var, dense: hl.Var, along: hl.Var, target: Target
) -> None:
    """Turn a square of `source`, which runs `along`, so that a reader's vectors lie `dense`."""
    side = square_side(target)
    source.compute_at(reader, level).reorder_storage(dense, along).reorder(along, dense)
    source.bound_storage(dense, side).bound_storage(along, side)
    source.vectorize(along, side, GUARD).unroll(dense, side, GUARD)


def square_side(target: Target) -> int:
    """LLVM finds good shuffles to transpose vectors of up to 256 bits."""
    return min(target.lanes, 8)


def axes_of(domain: hl.RDom) -> list[hl.RVar]:
    return [domain[axis] for axis in range(domain.dimensions())]


def static_extent(tensor: Tensor, axis: int, dynamic: Sequence[str], tile: int = 1) -> int | None:
    """Return how many tiles lie along an axis, or None if that is known only at run time."""
    return None if tensor.label(axis) in dynamic else ceil_div(tensor.shape[axis], tile)
