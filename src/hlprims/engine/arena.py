"""Orders a program's blocks in its one arena, once for all sizes.

Each block lies on top of the highest of the blocks that it must be above. So at any size one pass,
from the bottom up, gives every offset. A block whose size depends on data lies in a room instead:
memory that holds one block at a time, and grows by itself. So no offset changes during a run.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hlprims.engine.program import Block, Loop, Program, Step, bodies_of, operands_of
from hlprims.problems import dims

SEARCHED_GAPS = 64
"""Those nearest the top. What lies lower has long been alive, and a search would be quadratic."""

Order = Mapping[Block, Sequence[Block]]
"""The blocks from the bottom up, each with those that it must be above."""


def ordered(program: Program) -> Order:
    """Put each block, as it comes to life, in the smallest gap that holds it at typical sizes."""
    below, start, end = (
        defaultdict[Block, list[Block]](list),
        dict[Block, int](),
        dict[Block, int](),
    )
    alive: list[Block] = []
    for block, is_born in _events(program, in_rooms=False):
        if not is_born:
            del alive[bisect.bisect_left(alive, start[block], key=start.__getitem__)]
            continue
        size = max(dims.generic(block.nbytes), 1)
        floors = {
            i: end[alive[i - 1]] if i else 0
            for i in range(max(len(alive) - SEARCHED_GAPS, 0), len(alive) + 1)
        }
        gaps = ((start[alive[i]] - floor, i) for i, floor in floors.items() if i < len(alive))
        _, place = min((gap for gap in gaps if gap[0] >= size), default=(0, len(alive)))
        start[block], end[block] = floors[place], floors[place] + size
        alive.insert(place, block)
        for lower, upper in itertools.pairwise(alive[max(place - 1, 0) : place + 2]):
            below[upper].append(lower)
    return {block: below[block] for block in sorted(start, key=start.__getitem__)}


def rooms(program: Program) -> dict[Block, int]:
    """Give each block the smallest free room that typically holds it, or else the largest."""
    found, sizes, free = dict[Block, int](), dict[int, int](), list[tuple[int, int]]()
    for block, is_born in _events(program, in_rooms=True):
        if not is_born:
            bisect.insort(free, (sizes[found[block]], found[block]))
            continue
        size = dims.generic(block.nbytes)
        place = min(bisect.bisect_left(free, (size, 0)), len(free) - 1)
        held, room = free.pop(place) if free else (0, len(sizes) + 1)
        found[block], sizes[room] = room, max(held, size)
    return found


def verify(program: Program, order: Order) -> None:
    """Prove that blocks which are alive together do not overlap, whatever their sizes."""
    rank, alive = {block: i for i, block in enumerate(order)}, list[Block]()
    above = {(b, lower) for b in order for lower in order[b] if rank[lower] < rank[b]}
    for block, is_born in _events(program, in_rooms=False):
        place = bisect.bisect_left(alive, rank[block], key=rank.__getitem__)
        if not is_born:
            del alive[place]  # Its neighbours are still apart, by way of it.
            continue
        alive.insert(place, block)
        for lower, upper in itertools.pairwise(alive[max(place - 1, 0) : place + 2]):
            if (upper, lower) not in above:
                raise AssertionError("two blocks of the arena are alive together, and may overlap")


def _events(program: Program, in_rooms: bool) -> Iterator[tuple[Block, bool]]:
    """Yield each block when it comes to life, and again when it dies."""
    first, last, clock = dict[Block, int](), dict[Block, int](), itertools.count()
    loops: list[tuple[int, int, set[Block]]] = []

    def visit(steps: Sequence[Step]) -> set[Block]:
        used = set[Block]()
        for step in steps:
            time = next(clock)
            for block in (o.block for o in operands_of(step) if o.block.is_in_arena):
                first[block], last[block] = first.get(block, time), time
                used.add(block)
            inner = set[Block]().union(*map(visit, bodies_of(step)))
            if isinstance(step, Loop):
                loops.append((time, next(clock), inner))
            used |= inner
        return used

    visit(program.steps)
    for block in (output.block for output in program.outputs if output.block.is_in_arena):
        first[block], last[block] = first.get(block, 0), next(clock)
    for start, end, used in loops:
        # What enters a loop or leaves it must last through every iteration.
        for block in (block for block in used if first[block] < start or last[block] > end):
            first[block], last[block] = min(first[block], start), max(last[block], end)
    blocks = [block for block in first if block.is_in_room == in_rooms]
    events = [(first[b], False, b) for b in blocks] + [(last[b], True, b) for b in blocks]
    return ((block, not dies) for _, dies, block in sorted(events, key=lambda event: event[:2]))
