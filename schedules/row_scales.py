"""The loops that scale and round rows of float factors.

    for each group of rows
        for each row: its peak
        for each row: its sum of squares
        the scales, as one vector
        for each row: its integers

A group stays in L1 through the three passes, and its rows hide each other's latency.
"""

import halide as hl

from hlprims.algorithms.forms.row_scales import ScaledRows, k
from hlprims.schedules.loops import GUARD, ROUND_UP
from hlprims.schedules.targets import Target

GROUP = 8
LONG_ROW = 16
"""A row of so many vectors is reduced several at a time, since its latency would show."""

SHORT_ROW = 8
"""One of so few is unrolled."""

lane, neighbour = hl.vars("lane neighbour")


def along(
    rows: ScaledRows, level: hl.LoopLevel, group: hl.Var, target: Target, together: int = 1
) -> None:
    """Find the scales of some rows, neighbours along `group`, with vectors along each row.

    Rows whose lanes are reduced `together` share the shuffles, which cost more than a short row's
    arithmetic. So many must be there to read.
    """
    count, within, term = rows.count, hl.RVar("within"), rows.terms.x
    lanes = target.lanes * (4 if isinstance(count, int) and count >= LONG_ROW * target.lanes else 1)
    while isinstance(count, int) and count % lanes and lanes > target.lanes // 2:
        lanes //= 2
    steps = count // lanes if isinstance(count, int) and count % lanes == 0 else LONG_ROW
    for reduction in _by_groups(rows, level, group, max(together, GROUP)):
        update = reduction.update().split(term, term, within, lanes, GUARD)
        by_lane = update.rfactor(within, lane).reorder_storage(lane, group).reorder(lane, group)
        by_lane.vectorize(lane).update().reorder(lane, term, group).vectorize(lane)
        if steps <= SHORT_ROW:
            by_lane.update().unroll(term)
        update.atomic().vectorize(within).reorder(within, group).never_partition_all()
        if together > 1:
            update.split(group, group, neighbour, together, ROUND_UP).vectorize(neighbour)
        by_lane.compute_at(reduction, group)


def across(rows: ScaledRows, level: hl.LoopLevel, group: hl.Var, target: Target) -> None:
    """The same with a row in each lane, where neighbours along `group` lie side by side."""
    for reduction in _by_groups(rows, level, group, target.lanes):
        update = reduction.update().split(group, group, lane, target.lanes, GUARD).vectorize(lane)
        update.reorder(lane, *reduction.args(), rows.terms.x)


def round_along(rows: ScaledRows, target: Target) -> hl.Func:
    """Store each row as whole vectors. One more in front of it holds its scale."""
    integers = rows.integers
    width = 4 * target.lanes // integers.type().bytes()
    integers.bound(k, -width, rows.count + width).align_storage(k, width)
    integers.split(k, k, lane, width, GUARD).vectorize(lane).never_partition_all()
    return integers.partition(k, hl.Partition.Auto)


def innermost(func: hl.Func, first: hl.Var) -> list[hl.Var]:
    """Return the axes of a Func with this one in front."""
    return sorted(func.args(), key=lambda axis: axis.name() != first.name())


def _by_groups(rows: ScaledRows, level: hl.LoopLevel, group: hl.Var, size: int) -> list[hl.Func]:
    """Return the reductions. They start as whole vectors, so no lane that is read is unwritten."""
    reductions = [rows.peak] if rows.squares is None else [rows.peak, rows.squares]
    for stage in (*reductions, rows.scale, rows.inverse):
        if stage.args()[0].name() != group.name():
            order = innermost(stage, group)
            stage.reorder_storage(*order).reorder(*order)
        stage.compute_at(level).vectorize(group, size, ROUND_UP).never_partition_all()
    return reductions
