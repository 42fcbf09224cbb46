"""The knobs of fused layers. Each layer has knobs of its own besides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.fusion import Fusion
from hlprims.problems.tensor import round_up
from hlprims.schedules.knobs import TASKS, Knobs, deferred
from hlprims.schedules.targets import Target

MIN_HALOS = 8
"""A task computes its halo again, so it has at least so many times those rows of its own."""


@dataclass(frozen=True)
class FusionSchedule(Knobs):
    """The bands of rows in which the layers take turns."""

    algorithm: ClassVar[str] = "fused"
    definition = deferred("fusion.nest:DEFINITION")

    rows: int
    """Rows of the result in a band."""
    bands: int = 1
    """Bands in a task. Rows that one shares with the next are kept, and not computed again."""
    banded: bool = True
    """If not, each layer is computed whole, in turn."""

    def whole_layers(self, problem: Fusion, knobs: Sequence[Knobs]) -> int:
        """Count the first layers, which are computed whole, given the knobs of each."""
        layers, first = problem.problems, len(knobs) - 1
        units = [own.band_unit(layer) for own, layer in zip(knobs, layers, strict=True)]
        while first and units[first] and knobs[first].reads_bands:
            # A halo would put the ends of a band within the tiles of rows that are done together.
            is_split = units[first - 1] > 1 and any(layer.row_halo for layer in layers[first:])
            if is_split or not (units[first - 1] and problem.shares_rows(first - 1)):
                break
            first -= 1
        return first if self.banded and first < len(knobs) - 1 else len(knobs)

    def band_rows(self, problem: Fusion, knobs: Sequence[Knobs]) -> int:
        """Return `rows`, rounded up to whole tiles of every layer that works in bands."""
        pairs = list(zip(knobs, problem.problems, strict=True))[self.whole_layers(problem, knobs) :]
        return round_up(self.rows, math.lcm(*(own.band_unit(layer) for own, layer in pairs)))

    @classmethod
    def default(cls, problem: Fusion, target: Target) -> Self:
        """Keep a band of every layer's result in half of L2, beside the weights."""
        layers, room = problem.problems, target.l2_bytes // 2
        shape, axis = problem.outputs[0].shape, problem.row_axis
        if axis is None or problem.empty:
            return cls(1, banded=False)
        height, images = shape[axis], shape[0] if axis % len(shape) else 1
        between = sum(layer.outputs[0].nbytes for layer in layers[:-1]) // images
        rows = max(min(room * height // between, height // TASKS), 1)
        halo = sum(layer.row_halo for layer in layers[1:])
        task = min(max(height // TASKS, MIN_HALOS * halo), 2 * MIN_HALOS * halo)
        # Each band reads all the weights again, and a small result is near at hand as it is.
        weights = sum(layer.factors[1].nbytes for layer in layers if layer.factors)
        pays = weights <= room and between > 2 * target.l2_bytes
        return cls(rows, max(task // rows, 1), pays)
