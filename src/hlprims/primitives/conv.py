"""Convolution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlprims import chains
from hlprims.arrays import Array, layout_of
from hlprims.problems import maps
from hlprims.problems import window as windows
from hlprims.problems.checks import whole
from hlprims.problems.conv import Conv
from hlprims.problems.window import Padding, PerAxis, Window
from hlprims.requests import Request, Schedule, primitive


@primitive
def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    post: Sequence[chains.Step] = (),
    algorithm: str = "auto",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Cross-correlate `x` (N, C, *spatial) with `w` (O, C / groups, *kernel), in float32.

    `stride` and `dilation` are an int or one per axis. `padding` is an int, an int or a
    `(before, after)` pair per axis, "valid", "same" or "same_lower". The bias and then the
    post-ops are applied in the kernel. The result has the layout of `x`, or of `out` if given.
    """
    arrays = {"x": x, "w": w} if bias is None else {"x": x, "w": w, "bias": bias}
    arrays |= chains.operands(post)
    options = (stride, padding, dilation, groups, post)
    return Request("conv", _describe, arrays, options, out, isa, schedule, algorithm)


def geometry(
    x: tuple[int, ...],
    w: tuple[int, ...],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
) -> tuple[int, int, Window, int]:
    """Return the first fields of a convolution's problem, from the shapes of input and weights."""
    maps.check_rank("x", x)
    groups = whole("groups", groups, 1)
    if len(w) != len(x):
        raise ValueError(f"w must have shape (O, C / groups, *kernel) with {len(x)} axes, not {w}")
    if w[1] * groups != x[1]:
        raise ValueError(
            f"x has {x[1]} channels, but w with shape {w} and groups={groups} "
            f"takes {w[1] * groups}; shapes are (N, C, *spatial) and (O, C / groups, *kernel)"
        )
    return x[1], w[0], windows.from_arguments(x[2:], w[2:], stride, padding, dilation), groups


def _describe(
    arrays: Mapping[str, Array],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    post: Sequence[chains.Step],
) -> Conv:
    x = arrays["x"]
    shape = geometry(x.shape, arrays["w"].shape, stride, padding, dilation, groups)
    problem = Conv(*shape, layout_of(x), bias="bias" in arrays, batch=x.shape[0])
    if "out" in arrays and layout_of(arrays["out"]) != problem.layout:
        problem = replace(problem, out_layout=layout_of(arrays["out"]))
    return problem.with_post(chains.chain(post, arrays, problem.outputs[0]))
