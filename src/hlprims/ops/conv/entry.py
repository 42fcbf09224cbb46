"""Convolution and its two backward passes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hlprims import schedules
from hlprims.engine.registry import Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.ops.conv import reference as references
from hlprims.ops.options import DTYPE, LAYOUT, POST, PRECISION, SCALES, in_integers, with_last_place
from hlprims.ops.strided import TO
from hlprims.problems import post as posts
from hlprims.problems import scalar, types
from hlprims.problems import window as windows
from hlprims.problems.checks import one_of
from hlprims.problems.conv import DTYPES, Conv, ConvBackwardData, ConvBackwardWeights, DataPass
from hlprims.problems.tensor import LAYOUTS

_SCHEDULES = (
    schedules.DepthwisePlanarSchedule,
    schedules.DepthwiseSchedule,
    schedules.WinogradSchedule,
    schedules.PolyphaseSchedule,
    schedules.PlanarSchedule,
    schedules.ConvSchedule,
)
_OPTIONS = {
    "layout": LAYOUT,
    "to": TO,
    "filters": Option("plain", "the layout of the weights: plain or channels_last"),
    "bias": Option(False, "add a bias"),
    "post": POST,
    "dtype": Option("float32", f"the type of the data: {', '.join(DTYPES)}"),
    "scales": SCALES,
    "precision": PRECISION,
}


def _parse(
    kind: type[DataPass],
    text: str,
    layout: str,
    to: str,
    filters: str,
    post: Sequence[str],
    dtype: str,
    scales: str,
    precision: str,
    **flags: Any,
) -> DataPass:
    out_layout = one_of("to", to, LAYOUTS) if to not in ("", layout) else None
    problem = replace(
        kind.parse(text, layout), out_layout=out_layout, filter_layout=filters, **flags
    )
    data, weights = problem.factors
    data = replace(data, dtype=one_of("dtype", dtype, DTYPES))
    weights = replace(weights, dtype=types.weight_type(dtype))
    problem = problem.typed(*types.described(data, weights, scales, kind.output_axis))
    problem = problem.with_precision(precision)
    return problem.with_post(posts.parse(post, problem.outputs[0], problem.factors[0]))


def _parse_weights(text: str, layout: str, filters: str, dtype: str) -> ConvBackwardWeights:
    usual = layout if layout == "channels_last" else "plain"
    problem, dtype = ConvBackwardWeights.parse(text, layout), one_of("dtype", dtype, types.FLOATS)
    return replace(problem, filter_layout=filters or usual, dtype=dtype)


@with_last_place
def _tolerance(job: Job) -> float:
    problem = job.problem
    chain = problem.post if isinstance(problem, DataPass) else ()
    if isinstance(problem, DataPass) and problem.rounded_to:
        return in_integers(job, problem.terms, 1 if job.algorithm == "direct" else 4)
    if job.algorithm == "direct" or problem.factors[0].dtype in types.BYTES:
        return 0 if scalar.is_exact(chain) else 1e-5
    if all(op.name in ("relu", "add", "sub", "sum") for op in chain):
        return 1e-5
    # The bound is on the sums, which other post-ops may squeeze to about 1. A sample's products
    # have a standard deviation of 7, so its largest sum is about 5 x 7 x sqrt(terms).
    assert isinstance(problem, DataPass)
    return 1e-5 * 35 * math.sqrt(problem.forward.in_channels * windows.taps(problem.window))


CONV = register(
    Primitive(
        "conv",
        _SCHEDULES,
        functools.partial(_parse, Conv),
        references.conv,
        _OPTIONS,
        weights=("w", "bias"),
        tolerance=_tolerance,
    )
)

CONV_BACKWARD_DATA = register(
    Primitive(
        "conv_backward_data",
        (schedules.SubpixelSchedule, *_SCHEDULES),
        functools.partial(_parse, ConvBackwardData),
        references.conv_backward_data,
        _OPTIONS | {"transposed": Option(False, "call the arrays x and y, as conv_transpose does")},
        weights=("w", "bias"),
        tolerance=_tolerance,
    )
)

CONV_BACKWARD_WEIGHTS = register(
    Primitive(
        "conv_backward_weights",
        (
            schedules.DepthwisePlanarWeightsSchedule,
            schedules.DepthwiseWeightsSchedule,
            schedules.WinogradWeightsSchedule,
            schedules.ConvWeightsSchedule,
        ),
        _parse_weights,
        references.conv_backward_weights,
        {
            "layout": LAYOUT,
            "filters": Option("", "dw's layout: plain or channels_last (default: x's)"),
            "dtype": DTYPE,
        },
        tolerance=_tolerance,
    )
)
