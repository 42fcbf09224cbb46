"""Convolution, and the transposed convolution that is its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from hlprims.engine import chains
from hlprims.engine.arrays import Array, typed
from hlprims.engine.memory import layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import data_type
from hlprims.ops.conv.entry import CONV, CONV_BACKWARD_DATA
from hlprims.problems import activations, guards
from hlprims.problems import window as windows
from hlprims.problems.checks import whole
from hlprims.problems.conv import DTYPES, Conv, ConvBackwardData, DataPass
from hlprims.problems.window import Axis, Padding, PerAxis, Window

Pass = TypeVar("Pass", bound=DataPass)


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
    precision: str = "float32",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Cross-correlate `x` (N, C, *spatial) with `w` (O, C / groups, *kernel).

    Both are float32, bfloat16 or `Quantized`. Plain uint8 or int8 by int8 gives exact int32 sums.
    `stride` and `dilation` are an int or one per axis. `padding` is an int, an int or a
    `(before, after)` pair per axis, "valid", "same" or "same_lower". The bias and then the
    post-ops are applied in the kernel. The result has the layout of `x`, or of `out` if given.
    With `precision="int16"`, float32 is scaled, rounded and multiplied in that type.
    """
    arrays = {"x": x, "w": w} if bias is None else {"x": x, "w": w, "bias": bias}
    arrays |= chains.operands(post)
    options = (stride, padding, dilation, groups, post, precision)
    return Request(CONV, _describe, arrays, options, out, isa, schedule, algorithm)


@primitive
def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    post: Sequence[chains.Step] = (),
    algorithm: str = "auto",
    precision: str = "float32",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Spread `x` (N, C, *spatial) through `w` (C, O / groups, *kernel), as PyTorch does.

    `padding` trims the result, and `output_padding` lengthens it at the end of each axis.
    The other arguments are those of `conv`.
    """
    arrays = {"x": x, "w": w} if bias is None else {"x": x, "w": w, "bias": bias}
    arrays |= chains.operands(post)
    options = (stride, padding, output_padding, dilation, groups, post, precision)
    return Request(
        CONV_BACKWARD_DATA, _describe_transposed, arrays, options, out, isa, schedule, algorithm
    )


def geometry(
    names: tuple[str, str],
    x: tuple[int, ...],
    w: tuple[int, ...],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
) -> tuple[int, int, Window, int]:
    """Return the first fields of a convolution's problem, from the shapes of input and weights."""
    activations.check_rank(names[0], x)
    groups = whole("groups", groups, 1)
    if len(w) != len(x):
        raise ValueError(
            f"{names[1]} must have shape (O, C / groups, *kernel) with {len(x)} axes, not {w}"
        )
    if not guards.agree([w[1] * groups], [x[1]]):
        raise ValueError(
            f"{names[0]} has {x[1]} channels, but {names[1]} with shape {w} and groups={groups} "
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
    precision: str,
) -> Conv:
    x = arrays["x"]
    shape = geometry(("x", "w"), x.shape, arrays["w"].shape, stride, padding, dilation, groups)
    problem = Conv(*shape, layout_of(x), batch=x.shape[0])
    return completed(problem, arrays, post).with_precision(precision)


def _describe_transposed(
    arrays: Mapping[str, Array],
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    post: Sequence[chains.Step],
    precision: str,
) -> ConvBackwardData:
    x, w, groups = arrays["x"].shape, arrays["w"].shape, whole("groups", groups, 1)
    activations.check_rank("x", x)
    if len(w) != len(x) or w[0] != x[1]:
        raise ValueError(f"w must have shape ({x[1]}, O / groups, *kernel) to suit x {x}, not {w}")
    if isinstance(padding, str):
        raise ValueError(f"padding must be numbers for a transposed convolution, not {padding!r}")
    axes = windows.from_arguments(x[2:], w[2:], stride, padding, dilation)
    extras = windows.per_axis("output_padding", output_padding, len(axes), least=0)
    window = tuple(map(_widened, axes, extras))
    problem = ConvBackwardData(
        *(w[1] * groups, x[1], window, groups, layout_of(arrays["x"])), transposed=True, batch=x[0]
    )
    return completed(problem, arrays, post).with_precision(precision)


def _widened(axis: Axis, extra: int) -> Axis:
    """Return the axis that has as many outputs as this one has elements."""
    if extra >= max(axis.stride, axis.dilation):
        raise ValueError(f"output_padding must be less than stride or dilation, not {extra}")
    size = axis.reach(axis.size) + extra - axis.before - axis.after
    if size < 1 <= axis.size:
        raise ValueError(f"padding of {axis.before} and {axis.after} trims the whole result away")
    return replace(axis, size=size if axis.size > 0 else 0, after=axis.after - extra)


def completed(problem: Pass, arrays: Mapping[str, Array], post: Sequence[chains.Step]) -> Pass:
    """Add to a bare geometry what the arrays of a call say."""
    to = layout_of(arrays["out"]) if "out" in arrays else problem.layout
    problem = replace(
        problem,
        bias="bias" in arrays,
        filter_layout=filter_layout(arrays["w"]),
        out_layout=None if to == problem.layout else to,
    )
    data, weights = problem.factors
    data_type(data.name, arrays[data.name], DTYPES)
    data, weights = typed(data, arrays[data.name]), typed(weights, arrays["w"], is_weights=True)
    problem = problem.typed(data, weights, arrays["bias"].dtype.name if problem.bias else "")
    return problem.with_post(chains.chain(post, arrays, problem.outputs[0])) if post else problem


def filter_layout(like: Array) -> str:
    return "channels_last" if layout_of(like) == "channels_last" else "plain"
