"""Convolution and its two backward passes."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hlprims.problems import post as posts
from hlprims.problems.checks import one_of
from hlprims.problems.conv import Conv, ConvBackwardData, ConvBackwardWeights, MapPass
from hlprims.problems.tensor import LAYOUTS
from hlprims.references import conv as references
from hlprims.registry.filters import pack_filters
from hlprims.registry.job import Algorithm, Job
from hlprims.registry.primitive import Option, Primitive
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
    assert isinstance(job.problem, MapPass)
    return 0 if posts.is_exact(job.problem.post) else 1e-5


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
    (PLANAR, DIRECT),
    functools.partial(_parse, Conv),
    MAP_OPTIONS,
    references.conv,
    weights=("w", "bias"),
    tolerance=_tolerance,
)

CONV_BACKWARD_DATA = Primitive(
    "conv_backward_data",
    (PLANAR, DIRECT),
    functools.partial(_parse, ConvBackwardData),
    MAP_OPTIONS | {"transposed": Option(False, "call the maps x and y, as conv_transpose does")},
    references.conv_backward_data,
    weights=("w", "bias"),
    tolerance=_tolerance,
)

CONV_BACKWARD_WEIGHTS = Primitive(
    "conv_backward_weights",
    (DIRECT_WEIGHTS,),
    _parse_weights,
    {"layout": LAYOUT, "filters": Option("", "dw's layout: plain or channels_last (default: x's)")},
    references.conv_backward_weights,
)
