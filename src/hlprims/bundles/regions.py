"""Finds sizes that lie in none of some regions, or proves that there are none."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from hlprims.problems import dims

Region = Sequence[int]
"""The sizes at which each of these is at least 0."""
Box = Mapping[str, range]
"""The values of each symbol, the one to prefer first."""

GRID = 1 << 20
"""So many points are tried at once."""


def outside(regions: Sequence[Region], box: Box) -> dict[str, int] | None:
    """Halve the box until bounds or logic settle it, or until all its points can be tried."""
    within = {n: r.start + r.step * dims.symbol(n, 0, 0, len(r) - 1) for n, r in box.items()}
    narrowed = (narrowed_to(region, within | _single(box)) for region in regions)
    left = [region for region in narrowed if region is not None]
    if _are_exhaustive([set(_with_equations(region)) for region in left]):
        return None
    needs = [{atom.text for atom in dims.symbols(each)} for region in left for each in region]
    names = sorted(set[str]().union(*needs))
    if math.prod(lengths := [len(box[name]) for name in names]) > GRID:
        simplest = min(needs, key=len)
        name = max(sorted(simplest), key=lambda name: len(box[name]))
        middle = len(box[name]) // 2
        halves = ({**box, name: half} for half in (box[name][:middle], box[name][middle:]))
        return next(filter(None, (outside(regions, half) for half in halves)), None)
    grid, is_free = dict(zip(names, np.indices(lengths, sparse=True), strict=True)), np.True_
    operations = {"//": np.floor_divide, "min": np.minimum, "max": np.maximum}
    for region in left:
        broken = (dims.evaluate(each, lambda a: grid[a.text], operations) < 0 for each in region)
        is_free = is_free & functools.reduce(np.logical_or, broken)
    places = dict(zip(names, np.unravel_index(is_free.argmax(), lengths), strict=True))
    return {n: values[places.get(n, 0)] for n, values in box.items()} if is_free.any() else None


def narrowed_to(region: Region, sizes: Mapping[str, int]) -> Region | None:
    """Put sizes for symbols. Return the conditions that are still open, or None if one fails."""
    # An earlier condition rules out the sizes at which a divisor is not positive.
    operations = {
        "//": lambda a, b: a // dims.maximum(b, 1),
        "min": dims.minimum,
        "max": dims.maximum,
    }
    left = []
    for condition in region:
        new = dims.evaluate(condition, lambda a: sizes.get(a.text, dims.of_atom(a)), operations)
        if dims.bounds(new)[1] < 0:
            return None
        left += [new] * (dims.bounds(new)[0] < 0)
    return left


def _single(box: Box) -> dict[str, int]:
    return {name: values[0] for name, values in box.items() if len(values) == 1}


def _with_equations(region: Region) -> Region:
    """Write an equation as one condition, the opposite of the guard that says that sizes differ."""
    return [-dims.maximum(each, -each) if -each in region else each for each in region]


def _are_exhaustive(regions: Sequence[set[int]]) -> bool:
    """Tell whether some region holds, whichever of the conditions do."""
    if not (regions and all(regions)):
        return bool(regions)
    condition, *_ = min(regions, key=len)
    return all(
        _are_exhaustive([region - {true} for region in regions if -true - 1 not in region])
        for true in (-condition - 1, condition)
    )
