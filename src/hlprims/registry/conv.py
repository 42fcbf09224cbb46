"""Forward convolution."""

from collections.abc import Sequence
from dataclasses import replace

from hlprims.problems import post as posts
from hlprims.problems.checks import one_of
from hlprims.problems.conv import Conv, ConvGeometry
from hlprims.problems.tensor import LAYOUTS, Tensor
from hlprims.references.conv import conv
from hlprims.registry.job import Algorithm, Job
from hlprims.registry.primitive import Option, Primitive
from hlprims.registry.reorder import packing
from hlprims.schedules.knobs import planar
from hlprims.schedules.knobs.conv import ConvSchedule
from hlprims.schedules.knobs.planar import PlanarSchedule

LAYOUT = Option("channels_last", f"the layout of the maps: {', '.join(LAYOUTS)}")
POST = Option((), 'a post-op, such as "relu", "clip(0,6)" or "add"; repeat it for a chain')


def grouped_filters(problem: ConvGeometry) -> Tensor:
    """Return the weights as (G, O, I, *kernel), which are the same bytes."""
    shape = (problem.groups, problem.group_outputs, *problem.filters("w").shape[1:])
    return Tensor("w", shape)


def _pack_direct(job: Job) -> dict[str, Job]:
    assert isinstance(job.problem, Conv) and isinstance(job.knobs, ConvSchedule | PlanarSchedule)
    layout = job.knobs.weight_layout(job.problem, job.target)
    return {"w": packing(grouped_filters(job.problem), layout, job.target)}


def _parse(text: str, layout: str, to: str, bias: bool, post: Sequence[str]) -> Conv:
    out_layout = one_of("to", to, LAYOUTS) if to not in ("", layout) else None
    problem = replace(Conv.parse(text, layout), bias=bias, out_layout=out_layout)
    return problem.with_post(posts.parse(post, problem.outputs[0]))


def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, Conv)
    return 0 if posts.is_exact(job.problem.post) else 1e-5


DIRECT = Algorithm("direct", "conv.direct", "conv.direct", ConvSchedule, _pack_direct)

PLANAR = Algorithm(
    "direct",
    "conv.direct",
    "planar.planar",
    PlanarSchedule,
    _pack_direct,
    planar.objection,
    planar.suits,
)

CONV = Primitive(
    "conv",
    (PLANAR, DIRECT),
    _parse,
    {
        "layout": LAYOUT,
        "to": Option("", "the result's layout, if it is not the input's"),
        "bias": Option(False, "add a bias"),
        "post": POST,
    },
    conv,
    weights=("w", "bias"),
    tolerance=_tolerance,
)
