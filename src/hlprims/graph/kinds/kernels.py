"""Nodes that call a primitive. Their fields are its options, and it states their results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from hlprims.engine.arrays import Constant, Quantized
from hlprims.engine.chains import Step
from hlprims.engine.requests import Request, outline, primitive
from hlprims.engine.views import View
from hlprims.graph.ir import Node, Op, Shape, Value
from hlprims.ops.attention.functions import attention
from hlprims.ops.conv.functions import conv, conv_transpose
from hlprims.ops.elementwise.functions import elementwise
from hlprims.ops.gemm.functions import gemm
from hlprims.ops.low_bit_gemm.functions import low_bit_gemm
from hlprims.ops.norm.functions import group_norm, layer_norm
from hlprims.ops.pool.functions import avg_pool, max_pool
from hlprims.ops.recurrence.functions import recurrence
from hlprims.ops.reduce.functions import reduce
from hlprims.ops.reorder.functions import copy
from hlprims.ops.resize import functions as resizing
from hlprims.ops.resize.entry import RESIZE
from hlprims.ops.roi.functions import roi_align, roi_pool
from hlprims.ops.softmax.functions import softmax
from hlprims.ops.take.functions import take
from hlprims.problems import guards, scalar
from hlprims.problems.dims import Dim
from hlprims.problems.tensor import Tensor
from hlprims.problems.types import checked_parameters
from hlprims.problems.window import Padding, PerAxis


class Kernel(Op):
    primitive: ClassVar[Any]
    takes_chain: ClassVar[bool] = False
    sized: ClassVar[str] = ""
    """The option that may hold expressions, since it only gives the result's shape."""

    def request(
        self, node: Node, argument: Callable[[Value], Any], out: View | None = None
    ) -> Request:
        options = {
            name: option and guards.simplified(option) if name == self.sized else _pinned(option)
            for name, option in vars(self).items()
        }
        if self.takes_chain:
            options["post"] = [Step(k.op, k.operand and argument(k.operand)) for k in node.chain]
        made: Request = type(self).primitive.gather(*map(argument, node.inputs), **options, out=out)
        return made

    def result(self, node: Node) -> tuple[Shape, str]:
        def described() -> tuple[Shape, str]:
            made = self.request(node, lambda v: with_scale(v, View.dense(v.shape, v.dtype)))
            key = "result", outline(made, made.arrays.values())
            result = guards.once(key, lambda: made.describe(made.arrays, *made.options).outputs[0])
            return result.shape, result.dtype

        return guards.settled(described)


def _pinned(option: Any) -> Any:
    """An option is compiled in, so the plan holds only at its typical value."""
    if isinstance(option, tuple | list):
        return type(option)(map(_pinned, option))
    return int(option) if isinstance(option, Dim) else option


def with_scale(value: Value, array: Any) -> Any:
    """Return a value's array or view, as `Quantized` if its bytes stand for real numbers."""
    if value.bytes and value.dtype == value.bytes.dtype:
        return value.bytes
    if value.scale:
        return Quantized._unchecked(array, *checked_parameters(*value.scale, value.dtype), None)
    return array


def argument(value: Value, view: View | None) -> Any:
    """Return a value as a primitive takes it. A constant has no view."""
    return with_scale(value, view) if view else Constant(with_scale(value, value.data))


@primitive
def _resize(x: Any, *, out: Any = None, **options: Any) -> Request:
    """`hp.resize` does not offer the rounding."""
    return Request(RESIZE, resizing.describe, {"x": x}, tuple(options.values()), out, None, None)


@primitive
def _group_norm(x: Any, *affine: Any, groups: int, **options: Any) -> Any:
    return group_norm.gather(x, groups, *affine, **options)  # type: ignore[attr-defined]


@dataclass(frozen=True, kw_only=True)
class Convolution(Kernel):
    takes_chain = True
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    algorithm: str = "auto"
    precision: str = "float32"


@dataclass(frozen=True, kw_only=True)
class Conv(Convolution):
    primitive = conv


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Convolution):
    primitive = conv_transpose
    output_padding: PerAxis = 0


@dataclass(frozen=True)
class Gemm(Kernel):
    primitive, takes_chain = gemm, True
    beta: float = 0
    precision: str = "float32"


@dataclass(frozen=True)
class LowBitGemm(Kernel):
    primitive, takes_chain = low_bit_gemm, True
    bits: int
    block: int
    has_zero_points: bool
    rounds_a: bool


@dataclass(frozen=True)
class Attention(Kernel):
    primitive = attention
    causal: bool = False
    scale: float | None = None

    def result(self, node: Node) -> tuple[Shape, str]:
        q, k, _, *mask = node.inputs
        if mask and min(q.ndim, k.ndim) > 1:
            guards.broadcast(mask[0].shape, (*q.shape[:-1], k.shape[-2]))
        return super().result(node)


@dataclass(frozen=True)
class Pool(Kernel):
    kernel: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False


@dataclass(frozen=True)
class MaxPool(Pool):
    primitive = max_pool


@dataclass(frozen=True)
class AvgPool(Pool):
    primitive = avg_pool
    divisor: str = "include_padding"


@dataclass(frozen=True)
class Resize(Kernel):
    primitive, sized = _resize, "size"
    size: Shape | None
    scale: tuple[float, ...] | None
    mode: str
    coordinates: str
    rounding: str


@dataclass(frozen=True)
class Roi(Kernel):
    output_size: PerAxis
    spatial_scale: float


@dataclass(frozen=True)
class RoiPool(Roi):
    primitive = roi_pool
    edges: str


@dataclass(frozen=True)
class RoiAlign(Roi):
    primitive = roi_align
    sampling_ratio: int
    aligned: bool
    method: str = "bilinear"


@dataclass(frozen=True)
class Softmax(Kernel):
    primitive = softmax
    axis: int
    log: bool = False


@dataclass(frozen=True)
class LayerNorm(Kernel):
    primitive, takes_chain = layer_norm, True
    axis: int
    eps: float
    rms: bool = False


@dataclass(frozen=True)
class GroupNorm(Kernel):
    primitive, takes_chain = _group_norm, True
    groups: int
    eps: float


@dataclass(frozen=True)
class Reduce(Kernel):
    primitive = reduce
    kind: str
    axis: tuple[int, ...]
    keepdims: bool


@dataclass(frozen=True)
class Elementwise(Kernel):
    primitive, takes_chain = elementwise, True

    def result(self, node: Node) -> tuple[Shape, str]:
        """It is most of a model's nodes, and asking the primitive takes far longer."""
        x, operands = node.inputs[0], (k.operand for k in node.chain if k.name != "prelu")
        shape = guards.broadcast(x.shape, *(each.shape for each in operands if each))
        root = Tensor("y", (), dtype="float32" if x.scale else x.dtype)
        return shape, scalar.finished(tuple(link.op for link in node.chain), root).dtype


def function_of(value: Value) -> str:
    """Return the name of the scalar function that computes a value, if it is just one."""
    chain = value.node.chain if value.node and isinstance(value.op, Elementwise) else ()
    names = [link.name for link in chain if link.name != "load"]
    return names[0] if len(names) == 1 else ""


@dataclass(frozen=True)
class Recurrence(Kernel):
    primitive = recurrence
    cell: str
    is_reversed: bool


@dataclass(frozen=True)
class Take(Kernel):
    primitive = take


@dataclass(frozen=True)
class Broadcast(Kernel):
    primitive, sized = copy, "shape"
    shape: Shape

    def result(self, node: Node) -> tuple[Shape, str]:
        return self.shape, node.inputs[0].dtype
