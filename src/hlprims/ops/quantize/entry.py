"""Quantisation."""

import numpy as np

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.ops.options import DTYPE
from hlprims.ops.quantize.reference import quantize
from hlprims.problems import activations, notation, types
from hlprims.problems.checks import axis_of, one_of
from hlprims.problems.quantize import Quantize
from hlprims.problems.tensor import LAYOUTS, Tensor
from hlprims.schedules.quantize.knobs import QuantizeSchedule


def _parse(text: str, layout: str, dtype: str, to: str, axis: str, find_range: bool) -> Quantize:
    shape = notation.parse_shape(text)
    if one_of("layout", layout, LAYOUTS) != "plain":
        activations.check_rank("x", shape)
    source = Tensor("x", shape, layout, one_of("dtype", dtype, types.FLOATS))
    along = axis_of(int(axis), len(shape)) if axis else None
    return Quantize.of(source, one_of("to", to, types.BYTES), along, find_range)


def _sample(problem: Quantize, rng: Random) -> Sample:
    """Scales of 2 make ties, and the smaller ones saturate."""
    arrays = small_integers(problem, rng)
    if not problem.finds_range:
        scales = rng.choice([2, 0.1, 0.01], arrays["y_scale"].shape)
        arrays["y_scale"] = np.asarray(scales, np.float32)
    return arrays


QUANTIZE = register(
    Primitive(
        "quantize",
        (QuantizeSchedule,),
        _parse,
        quantize,
        {
            "layout": Option("plain", "the input's layout"),
            "dtype": DTYPE,
            "to": Option("uint8", "the result's type: uint8 or int8"),
            "axis": Option("", "an axis with a scale for each of its items"),
            "find_range": Option(False, "take the scale and the zero point from the data"),
        },
        weights=("y_scale", "y_zero_point"),
        sample=_sample,
    )
)
