"""Sampling maps at any points. Only models call it."""

from typing import Any

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.ops.grid_sample.reference import grid_sample
from hlprims.problems import notation
from hlprims.problems.grid_sample import GridSample
from hlprims.schedules.grid_sample.knobs import GridSampleSchedule


def _parse(text: str, mask: bool, **options: Any) -> GridSample:
    keys = ("mb", "g", "ic", "id", "ih", "iw", "ow")
    given = {"mb": 1, "g": 1} | notation.parse_entries(text, keys, required=("ic", "iw", "ow"))
    size = tuple(given[key] for key in ("id", "ih", "iw") if key in given)
    return GridSample(
        given["g"], given["ic"], size, given["ow"], has_mask=mask, batch=given["mb"], **options
    )


def _sample(problem: GridSample, rng: Random) -> Sample:
    """The points lie in and around the maps, at fractions that scaling keeps exact."""
    reach = 16 * (max(problem.size) + 2 if problem.coordinates == "indices" else 2)
    grid = rng.integers(-reach, reach, problem.inputs[1].shape) / 16
    return small_integers(problem, rng) | {"grid": grid.astype(problem.dtype)}


_OPTIONS = {
    "layout": Option("plain", "plain or channels_last"),
    "dtype": Option("float32", "float32 or float64"),
    "mode": Option("linear", "nearest, linear or cubic"),
    "padding": Option("zeros", "what lies outside the maps: zeros, border or reflection"),
    "coordinates": Option("edges", "what -1 and 1 stand for: edges or corners; or else indices"),
    "mask": Option(False, "multiply each point's samples by a number"),
}
GRID_SAMPLE = register(
    Primitive(
        "grid_sample",
        (GridSampleSchedule,),
        _parse,
        grid_sample,
        _OPTIONS,
        sample=_sample,
        tolerance=lambda _: 1e-5,
    )
)
