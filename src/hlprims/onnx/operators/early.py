"""The first opsets' forms of some operators, and those that they had on trial and then dropped."""

from collections.abc import Sequence

import numpy as np
import onnx

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary
from hlprims.graph.ops.arithmetic import along
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import OPERATORS, Fixed, Known, operator, standard
from hlprims.problems.checks import axis_of, one_of


def _broadcasting(name: str) -> None:
    @operator(name, before=7)
    def _(a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0) -> Sequence[Value]:
        """`axis` is the one of `a` at which the axes of `b` start."""
        if broadcast and axis is not None and b.size != 1:
            b = ops.reshape(b, (*b.shape, *[1] * (a.ndim - axis_of(axis, a.ndim) - b.ndim)))
        return OPERATORS[name]([a, b], {})


for _name in ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less", "Greater", "And", "Or", "Xor"):
    _broadcasting(_name)


@operator("Cast", before=6)
def _cast(x: Value, *, to: str) -> Sequence[Value]:
    types = dict(onnx.TensorProto.DataType.items())
    return OPERATORS["Cast"]([x], {"to": types[one_of("to", to, types)]})


@operator("Selu", before=6)
def _selu(x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Sequence[Value]:
    return OPERATORS["Selu"]([x], {"alpha": alpha, "gamma": gamma})


@operator("Dropout", before=10)
def _dropout(x: Value, *, is_test: int = 0, ratio: float = 0.5, opset: int) -> list[Value]:
    """The mask had the type of the data."""
    if opset < 7 and ratio and not is_test:
        raise UnsupportedError("it is in training mode, since is_test is 0")
    return [x, ops.expand(constant(1, x.dtype), x.shape)]


@operator("Pad", before=2)
def _pad(x: Value, *, paddings: Known, mode: str = "constant", value: float = 0) -> Sequence[Value]:
    return OPERATORS["Pad"]([x], {"pads": paddings, "mode": mode, "value": value})


@operator("Tile", before=6)
def _tile(x: Value, tiles: Known, axis: Fixed) -> Value:
    along = axis_of(int(axis.item()), x.ndim)
    return ops.tile(x, [int(tiles.item()) if a == along else 1 for a in range(x.ndim)])


@operator("Upsample", before=7)
def _upsample(
    x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Sequence[Value]:
    scales = np.array([1, 1, height_scale, width_scale])
    return OPERATORS["Upsample"]([x], {"scales": scales, "mode": mode})


@operator("MeanVarianceNormalization", before=9)
def _mean_variance_norm(
    x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Sequence[Value]:
    axes = [axis for axis in range(x.ndim) if across_channels or axis != 1]
    if normalize_variance:
        return standard("MeanVarianceNormalization", x, axes=axes)
    return [binary("sub", x, ops.reduce(x, "mean", axes, True))]


@operator("Affine")
def _affine(x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return unary("linear", x, alpha, beta)


@operator("ScaledTanh")
def _scaled_tanh(x: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return binary("mul", unary("tanh", binary("mul", x, beta)), alpha)


@operator("ParametricSoftplus")
def _parametric_softplus(x: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return binary("mul", unary("softplus", binary("mul", x, beta)), alpha)


@operator("Scale")
def _scale(x: Value, *, scale: float = 1) -> Value:
    return binary("mul", x, scale)


@operator("ImageScaler")
def _image_scaler(x: Value, *, bias: Sequence[float] = (0,), scale: float = 1) -> Value:
    return binary("add", binary("mul", x, scale), along(constant(bias, x.dtype), 1, x.ndim))


@operator("Crop")
def _crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the height and the width that are left."""
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, size in ((2, top, height), (3, left, width)):
        x = ops.split(x, axis, [start, size, x.shape[axis] - start - size])[1]
    return x


@operator("DynamicSlice")
def _dynamic_slice(x: Value, starts: Known, ends: Known, axes: Fixed = None) -> Sequence[Value]:
    return standard("Slice", x, starts=starts, ends=ends, axes=axes)
