"""The loop nest of fused layers.

    parallel for each image, and run of bands
        for each band of the result's rows
            each earlier layer's own nest, on the rows that the band needs and that are new
            the last layer's own nest, on the band

A layer that cannot work in bands is computed whole beforehand, as are those before it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Size, Stages
from hlprims.problems.fusion import Fusion, digits_of
from hlprims.problems.problem import Problem
from hlprims.schedules import loops
from hlprims.schedules.definition import AnyDefinition, Definition
from hlprims.schedules.fusion.knobs import FusionSchedule
from hlprims.schedules.knobs import Knobs
from hlprims.schedules.loops import GUARD, Output
from hlprims.schedules.targets import Target

band, task, image = hl.vars("fused_band fused_task fused_image")


@dataclass(frozen=True)
class LayerStages:
    """One of the fused layers."""

    stages: Stages
    """Those of its own algorithm."""
    func: hl.Func
    """Its result, which has a loop for each digit of its layout."""
    knobs: Knobs
    sizes: Mapping[str, hl.Expr]
    """Those that are known only at run time, by label."""
    out: Output
    _problem: Problem
    extents: Sequence[Size]
    """Of each digit, unless a buffer has them."""
    _nest: Callable[[], object]

    def schedule(self, parallel: bool = False) -> hl.Func:
        """Give the layer the loop nest that it has alone, and return its result.

        It then computes whole rows: any of them on one thread, or all of them in `parallel`.
        """
        free = () if parallel else (*self._rows, *self._images)
        for digit, extent in enumerate(self.extents):
            if digit not in free:
                self.func.bound(self.func.args()[digit], 0, extent)
        token = loops.is_nested.set(not parallel)
        try:
            self._nest()
        finally:
            loops.is_nested.reset(token)
        return self.func

    @property
    def _rows(self) -> list[int]:
        axis = self._problem.row_axis
        return digits_of(self.out.tensor, -2 if axis is None else axis)

    @property
    def _images(self) -> list[int]:
        return [digit for digit in digits_of(self.out.tensor, 0) if digit not in self._rows]


@dataclass(frozen=True)
class FusedStages(Stages):
    layers: tuple[LayerStages, ...]

    def bands(self, rows: int, count: int = 1) -> tuple[hl.Var, hl.Var]:
        """Cut the result into parallel tasks of `count` bands of `rows` rows. Return both loops.

        They stay outside the loops of the last layer's own nest, so call this first.
        """
        last = self.layers[-1]
        func, own = last.func, last.func.args()
        row, images = own[last._rows[-1]], [own[digit] for digit in last._images]
        func.split(row, band, row, rows, GUARD).split(band, task, band, count, GUARD)
        func.reorder(*own, band, task)
        for loop in images:
            func.split(loop, image, loop, 1).reorder(*own, band, task, image)
            func.fuse(task, image, task)
        func.parallel(task).never_partition([band, task])
        return task, band


def fused(problem: Fusion, layers: Sequence[LayerStages]) -> FusedStages:
    """Its inputs are the layers, each of which already reads the one before."""
    return FusedStages(layers[-1].stages.results, tuple(layers))


def nest(
    stages: FusedStages, outputs: list[Output], knobs: FusionSchedule, problem: Fusion, _: Target
) -> None:
    own, last = [layer.knobs for layer in stages.layers], stages.layers[-1]
    whole = knobs.whole_layers(problem, own)
    if whole < len(own):
        stages.bands(knobs.band_rows(problem, own), knobs.bands)
    for index, layer in enumerate(stages.layers):
        func = layer.schedule(parallel=index < whole)
        if layer is not last and index < whole:
            func.compute_root()
        elif layer is not last:
            func.store_at(last.func, task).compute_at(last.func, band)


DEFINITION: AnyDefinition = Definition(fused, nest)
