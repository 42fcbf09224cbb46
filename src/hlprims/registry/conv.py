"""Convolution and its two backward passes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hlprims.problems import post as posts
from hlprims.problems import window as windows
from hlprims.problems.checks import one_of
from hlprims.problems.conv import Conv, ConvBackwardData, ConvBackwardWeights, MapPass
from hlprims.problems.tensor import LAYOUTS
from hlprims.references import conv as references
from hlprims.registry import depthwise
from hlprims.registry.filters import pack_filters
from hlprims.registry.job import Algorithm, Job
from hlprims.registry.primitive import Option, Primitive
from hlprims.registry.winograd import WINOGRAD, WINOGRAD_WEIGHTS
from hlprims.schedules.knobs import planar
from hlprims.schedules.knobs.conv import ConvSchedule
from hlprims.schedules.knobs.conv_weights import ConvWeightsSchedule
from hlprims.schedules.knobs.planar import PlanarSchedule

LAYOUT = Option("channels_last", f"the layout of the maps: {', '.join(LAYOUTS)}")
POST = Option((), 'a post-op, such as "relu", "clip(0,6)" or "add"; repeat it for a chain')
MAP_OPTIONS = {
    "layout": LAYOUT,
    "to": Option("", "the result's layout, if it is not the input's"),
    "filters": Option("plain", "the layout of the weights: plain or channels_last"),
    "bias": Option(False, "add a bias"),
    "post": POST,
}


def _parse(
    kind: type[MapPass],
    text: str,
    layout: str,
    to: str,
    filters: str,
    post: Sequence[str],
    **flags: Any,
) -> MapPass:
    out_layout = one_of("to", to, LAYOUTS) if to not in ("", layout) else None
    problem = replace(
        kind.parse(text, layout), out_layout=out_layout, filter_layout=filters, **flags
    )
    return problem.with_post(posts.parse(post, problem.outputs[0]))


def _parse_weights(text: str, layout: str, filters: str) -> ConvBackwardWeights:
    usual = layout if layout == "channels_last" else "plain"
    return replace(ConvBackwardWeights.parse(text, layout), filter_layout=filters or usual)


def _tolerance(job: Job) -> float:
    problem = job.problem
    chain = problem.post if isinstance(problem, MapPass) else ()
    if job.algorithm.name != "winograd":
        return 0 if posts.is_exact(chain) else 1e-5
    if all(op.name in ("relu", "add", "sub", "sum") for op in chain):
        return 1e-5
    # The bound is on the sums, which other post-ops may squeeze to about 1. A sample's largest is
    # some five deviations of its terms, of 7 each.
    assert isinstance(problem, MapPass)
    return 1e-5 * 35 * math.sqrt(problem.forward.in_channels * windows.taps(problem.window))


DIRECT = Algorithm("direct", "conv.direct", "conv.direct", ConvSchedule, pack_filters)
PLANAR = Algorithm(
    "direct",
    "conv.direct",
    "planar.planar",
    PlanarSchedule,
    pack_filters,
    planar.objection,
    planar.suits,
)
DIRECT_WEIGHTS = Algorithm(
    "direct", "conv_weights.direct", "conv_weights.direct", ConvWeightsSchedule
)

CONV = Primitive(
    "conv",
    (*depthwise.MAP_PASSES, WINOGRAD, PLANAR, DIRECT),
    functools.partial(_parse, Conv),
    MAP_OPTIONS,
    references.conv,
    weights=("w", "bias"),
    tolerance=_tolerance,
)

CONV_BACKWARD_DATA = Primitive(
    "conv_backward_data",
    (*depthwise.MAP_PASSES, WINOGRAD, PLANAR, DIRECT),
    functools.partial(_parse, ConvBackwardData),
    MAP_OPTIONS | {"transposed": Option(False, "call the maps x and y, as conv_transpose does")},
    references.conv_backward_data,
    weights=("w", "bias"),
    tolerance=_tolerance,
)

CONV_BACKWARD_WEIGHTS = Primitive(
    "conv_backward_weights",
    (*depthwise.WEIGHTS, WINOGRAD_WEIGHTS, DIRECT_WEIGHTS),
    _parse_weights,
    {"layout": LAYOUT, "filters": Option("", "dw's layout: plain or channels_last (default: x's)")},
    references.conv_backward_weights,
    tolerance=_tolerance,
)
