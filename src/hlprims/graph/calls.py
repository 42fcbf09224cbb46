"""A node as a call of a primitive, on arrays whose memory is never touched."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims import post
from hlprims.engine.arrays import Constant, Quantized
from hlprims.engine.chains import Step
from hlprims.engine.requests import Request, primitive
from hlprims.graph.ir import Node, Value
from hlprims.ops.attention.functions import attention
from hlprims.ops.conv.functions import conv, conv_transpose
from hlprims.ops.elementwise.functions import elementwise
from hlprims.ops.gemm.functions import gemm
from hlprims.ops.norm.functions import group_norm, layer_norm
from hlprims.ops.pool.functions import avg_pool, max_pool
from hlprims.ops.reduce.functions import reduce
from hlprims.ops.reorder.functions import copy
from hlprims.ops.resize import functions as resizing
from hlprims.ops.resize.entry import RESIZE
from hlprims.ops.roi.functions import roi_align
from hlprims.ops.softmax.functions import softmax
from hlprims.ops.take.functions import take
from hlprims.problems import scalar


@primitive
def _resize(x: Any, size: Any, scale: Any, how: tuple[str, str, str], out: Any = None) -> Request:
    """`how` is the mode, the coordinates, and the rounding that `hp.resize` does not offer."""
    return Request(RESIZE, resizing.describe, {"x": x}, (size, scale, *how), out, None, None)


@primitive
def _group_norm(
    x: Any, weight: Any = None, bias: Any = None, *, groups: int, **options: Any
) -> Any:
    return group_norm.gather(x, groups, weight, bias, **options)  # type: ignore[attr-defined]


@primitive
def pointwise(*arrays: Any, function: str, to: str = "", out: Any = None) -> Any:
    dtype = to or scalar.computed_type(getattr(arrays[-1], "array", arrays[-1]).dtype.name)
    loads = [Step(scalar.Op("load", reads=(), dtype=dtype), a) for a in arrays[1:-1]]
    op = scalar.Op(function, reads=(0, 1) if loads else (-1,), dtype=dtype)
    steps = [*loads, Step(op, *arrays[1:][-1:])]
    if loads and getattr(arrays[-1], "array", arrays[-1]).dtype.name == "bfloat16":
        steps.append(Step(scalar.Op("cast", dtype="bfloat16")))
    return elementwise.gather(arrays[0], steps, out=out)  # type: ignore[attr-defined]


FUNCTIONS: dict[str, Any] = {
    **{
        f.__name__: f
        for f in (conv, conv_transpose, gemm, max_pool, avg_pool, attention, roi_align)
    },
    **{f.__name__: f for f in (softmax, layer_norm, reduce, elementwise, pointwise, take, copy)},
    "group_norm": _group_norm,
    "resize": _resize,
}
WITH_CHAINS = ("conv", "conv_transpose", "gemm", "layer_norm", "group_norm", "elementwise")


def unwritten(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> NDArray[Any]:
    """Return an array with its axes in this order. Pages that nothing touches cost no memory."""
    order = range(len(shape)) if order is None else order
    return np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order).astype(int))


def dressed(value: Value, array: Any) -> Any:
    """Return a value's array as a primitive takes it."""
    if value.bytes and value.dtype == value.bytes.dtype:
        return Constant(value.bytes)
    if value.scale:
        return (
            Quantized(array, *value.scale)
            if value.data is None
            else Constant(Quantized(array, *value.scale))
        )
    return array if value.data is None else Constant(array)


def request(node: Node, argument: Callable[[Value], Any], out: Any = None) -> Request:
    options = dict(node.options)
    if node.op in WITH_CHAINS:
        options["post"] = [
            getattr(post, link.name)(*([argument(link.operand)] if link.operand else link.numbers))
            for link in node.chain
        ]
    made: Request = FUNCTIONS[node.op].gather(*map(argument, node.inputs), **options, out=out)
    return made


def result_of(op: str, inputs: Sequence[Value], options: Mapping[str, Any]) -> Value:
    """Return the result of a primitive, which checks the arguments and works out its shape."""
    node = Node(op, list(inputs), dict(options))
    made = request(node, lambda value: np.broadcast_to(np.empty((), value.dtype), value.shape))
    result = made.describe(made.arrays, *made.options).outputs[0]
    return Value(result.shape, result.dtype, node)
