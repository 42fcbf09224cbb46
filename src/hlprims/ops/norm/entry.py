"""Layer norm and group norm."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hlprims.engine.registry import Option, Primitive, register
from hlprims.ops import strided
from hlprims.ops.norm.reference import norm
from hlprims.ops.options import DTYPE, POST
from hlprims.problems import post as posts
from hlprims.problems.norm import Norm
from hlprims.problems.tensor import Tensor
from hlprims.schedules.reduction.knobs import NormSchedule


def _parse(
    text: str,
    layout: str,
    to: str,
    dtype: str,
    eps: str,
    affine: bool,
    post: Sequence[str],
    **own: Any,
) -> Norm:
    x = strided.parse_input(text, layout, dtype)
    y = strided.result_like(x, to and strided.parse_layout(to, x.shape))
    if "groups" in own:
        problem = Norm.of_groups(x, y, int(own["groups"]), float(eps))
    else:
        problem = Norm.of_layer(x, y, int(own["axis"]), float(eps), own["rms"])
    weight = Tensor("weight", problem.affine_shape, dtype=dtype) if affine else None
    bias = replace(weight, name="bias") if weight and not problem.rms else None
    return problem.with_affine(weight, bias, posts.parse(post, y, x)).labelled()


def _registered(name: str, **own: Option) -> Primitive:
    options = {"layout": strided.LAYOUT, "to": strided.TO, "dtype": DTYPE, **own}
    options["eps"] = Option("1e-5", "what is added to the variance")
    options |= {"affine": Option(False, "apply a weight, and a bias unless rms"), "post": POST}
    weights = ("weight", "bias")
    return register(
        Primitive(name, (NormSchedule,), _parse, norm, options, weights, tolerance=strided.rounding)
    )


LAYER_NORM = _registered(
    "layer_norm",
    axis=Option("-1", "the first of the axes that are normalised together"),
    rms=Option(False, "leave the mean in"),
)
GROUP_NORM = _registered("group_norm", groups=Option("1", "the groups of channels"))
