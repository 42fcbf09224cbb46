"""The gradients of convolution."""

from collections.abc import Mapping, Sequence
from typing import Any

from hlprims.engine.arrays import Array, dtype_of
from hlprims.engine.memory import layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import checked_shape
from hlprims.ops.conv.entry import CONV_BACKWARD_DATA, CONV_BACKWARD_WEIGHTS
from hlprims.ops.conv.functions import completed, filter_layout, geometry
from hlprims.problems.conv import ConvBackwardData, ConvBackwardWeights
from hlprims.problems.types import FLOATS
from hlprims.problems.window import Padding, PerAxis


@primitive
def conv_backward_data(
    dy: Any,
    w: Any,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return the gradient of `conv` for an `x` of `input_shape`, given that of its result.

    The options are those of the forward call. The result has the layout of `dy`, or of `out`.
    """
    arrays, options = {"dy": dy, "w": w}, (input_shape, stride, padding, dilation, groups)
    return Request(CONV_BACKWARD_DATA, _to_data, arrays, options, out, isa, schedule, algorithm)


@primitive
def conv_backward_weights(
    x: Any,
    dy: Any,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return `(dw, db)`, the gradients of `conv` for its weights and bias, summed over the batch.

    The options are those of the forward call. `dw` is channels-last if `x` is, and else plain.
    """
    arrays, options = {"x": x, "dy": dy}, (weight_shape, stride, padding, dilation, groups)
    return Request(
        CONV_BACKWARD_WEIGHTS, _to_weights, arrays, options, out, isa, schedule, algorithm
    )


def _to_data(arrays: Mapping[str, Array], input_shape: Any, *options: Any) -> ConvBackwardData:
    shape = checked_shape("input_shape", input_shape)
    dtype_of("dy", arrays["dy"], FLOATS)
    fields = geometry(("input_shape", "w"), shape, arrays["w"].shape, *options)
    return completed(ConvBackwardData(*fields, layout_of(arrays["dy"]), batch=shape[0]), arrays, ())


def _to_weights(
    arrays: Mapping[str, Array], weight_shape: Any, *options: Any
) -> ConvBackwardWeights:
    x, shape = arrays["x"], checked_shape("weight_shape", weight_shape, "(O, C / groups, *kernel)")
    fields = geometry(("x", "weight_shape"), x.shape, shape, *options)
    return ConvBackwardWeights(
        *fields,
        layout_of(x),
        filter_layout=filter_layout(x),
        dtype=dtype_of("x", x, FLOATS),
        batch=x.shape[0],
    )
