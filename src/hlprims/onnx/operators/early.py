"""The first opsets' forms of some operators, in terms of the present ones."""

from collections.abc import Sequence

import numpy as np
import onnx

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.onnx.operators.table import OPERATORS, Fixed, Known, operator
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
