"""Finds in a graph what one kernel can do: an operation, and all that folds or fuses into it."""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import Node

import hlprims as hp
from hlprims.torch import algorithms, tensors
from hlprims.torch.capture import Capture
from hlprims.torch.nodes import arguments, example, is_fixed, name_of, traced_order
from hlprims.torch.tensors import Order

Arguments = Mapping[str, Any]

MAX_FUSED = 16
FEW_CHANNELS = 4
"""An input with no more than these is read as it lies, since a copy would cost more."""

_ACTIVATIONS: dict[str, Callable[[Arguments], Any]] = {
    "relu": lambda _: hp.post.relu(),
    "relu6": lambda _: hp.post.clip(0, 6),
    "leaky_relu": lambda a: hp.post.relu(a["negative_slope"]),
    "hardtanh": lambda a: hp.post.clip(a["min_val"], a["max_val"]),
    "clamp": lambda a: hp.post.clip(_or(a["min"], -math.inf), _or(a["max"], math.inf)),
    "elu": lambda a: hp.post.elu(a["alpha"]) if a["scale"] == a["input_scale"] == 1 else None,
    "gelu": lambda a: hp.post.gelu(a["approximate"] == "tanh"),
    "softplus": lambda a: hp.post.softplus() if a["beta"] == 1 and a["threshold"] >= 20 else None,
    "silu": lambda _: hp.post.swish(),
    "mish": lambda _: hp.post.mish(),
    "sigmoid": lambda _: hp.post.sigmoid(),
    "tanh": lambda _: hp.post.tanh(),
    "hardsigmoid": lambda _: hp.post.hardsigmoid(),
    "hardswish": lambda _: hp.post.hardswish(),
    "abs": lambda _: hp.post.abs(),
}
_BINARY = ("add", "sub", "mul", "div")


class Unmapped(Exception):
    """Says why an operation of a kind that we know is left to PyTorch."""


@dataclass(eq=False)
class Layer:
    """One kernel's worth of the graph."""

    function: Callable[..., Any]
    nodes: list[Node]
    """The operation, and then what was folded or fused into it. The last gives the result."""
    reads: list[tuple[Node, Order]]
    """The input, and then the operands of post-ops, each with the layout in which it is wanted."""
    order: Order
    options: dict[str, Any]
    weight: Tensor | None = None
    bias: Tensor | None = None
    post: list[Any] = field(default_factory=list)
    post_constants: list[Tensor] = field(default_factory=list)

    @property
    def is_linear(self) -> bool:
        """A linear layer's kernel sees all leading axes as one."""
        return self.function is hp.gemm

    @property
    def shape(self) -> tuple[int, ...]:
        return _example_shape(self.nodes[0])

    def example(self, node: Node, order: Order) -> NDArray[np.float32]:
        """Return an array with a node's shape, whose memory is never touched."""
        shape = _example_shape(node)
        array = np.empty([shape[axis] for axis in order], np.float32)
        return array.reshape(-1, shape[-1]) if self.is_linear else _logical(array, order)

    def call(self) -> "functools.partial[Any]":
        x, options = self.example(*self.reads[0]), dict(self.options)
        options["out"] = self.example(self.nodes[0], self.order)
        if self.weight is None:
            return functools.partial(self.function, x, **options)
        weight, bias, post = self.weight, self.bias, list(self.post)
        if self.is_linear:
            weight = weight.T
            post[:0] = [] if bias is None else [hp.post.add(_constant(bias))]
        elif bias is not None:
            options["bias"] = _constant(bias)
        return functools.partial(self.function, x, _constant(weight), post=post, **options)

    def identity(self) -> Hashable:
        """Return what is equal for layers that can share a plan, whatever their batch sizes."""
        digest, shapes = hashlib.sha256(), []
        for constant in (self.weight, self.bias, *self.post_constants):
            shapes.append(None if constant is None else constant.shape)
            if constant is not None:
                digest.update(tensors.array_of(constant.contiguous()).data)
        reads = [(self.example(*read).shape[1:], read[1]) for read in self.reads]
        operands = [isinstance(step.operand, np.ndarray) for step in self.post]
        described = repr((self.options, self.post, operands, reads, shapes))
        return self.function, described, digest.digest()


def find_layers(capture: Capture, algorithm: str) -> tuple[list[Layer], dict[Node, str]]:
    """Return the layers, and the reasons why other operations of their kinds are not among them."""
    layers, reasons = [], {}
    taken: set[Node] = set()
    for node in capture.nodes:
        kind = name_of(node).removesuffix("1d").removesuffix("2d").removesuffix("3d")
        if kind not in _KINDS or capture.is_constant(node):
            continue
        try:
            layer = _KINDS[kind](capture, node, arguments(node))
        except Unmapped as reason:
            reasons[node] = str(reason)
            continue
        if kind.startswith("conv"):
            layer.options["algorithm"] = _algorithm(layer, algorithm)
        while layer.weight is not None and len(layer.post) < MAX_FUSED:
            user, *others = layer.nodes[-1].users or [node]
            if others or user in taken or _is_overwritten(capture, layer):
                break
            if not _absorb(capture, layer, user):
                break
            layer.nodes.append(user)
        x, plain = node.args[0], tensors.plain(len(layer.shape))
        narrow = kind == "conv" and _example_shape(x)[1] <= FEW_CHANNELS
        if narrow and x not in taken and traced_order(x) == plain:
            layer.reads[0] = (x, plain)
        taken.update(layer.nodes)
        layers.append(layer)
    return layers, reasons


def _is_overwritten(capture: Capture, layer: Layer) -> bool:
    """A layer runs where its last operation stood, so what it reads must last until then."""
    return not capture.volatile.isdisjoint([layer.nodes[-1], *(read for read, _ in layer.reads)])


def _algorithm(layer: Layer, algorithm: str) -> str:
    assert layer.weight is not None
    window = (layer.options[name] for name in ("stride", "dilation", "groups"))
    algorithm = algorithms.for_window(algorithm, layer.weight.shape[2:], *window)
    return algorithms.for_weights(algorithm, tensors.array_of(layer.weight))


def _conv(capture: Capture, node: Node, a: Arguments) -> Layer:
    transposed = "output_padding" in a
    layer = _over_maps(hp.conv_transpose if transposed else hp.conv, node)
    names = ("stride", "padding", "dilation", *["output_padding"] * transposed)
    layer.options = {name: _per_axis(a[name]) for name in names} | {"groups": a["groups"]}
    layer.weight, layer.bias = _weights(capture, a)
    return layer


def _linear(capture: Capture, node: Node, a: Arguments) -> Layer:
    weight, bias = _weights(capture, a)
    shape = _float_shape(a["input"])
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Unmapped("the weight is no matrix, or the bias no vector")
    order = tensors.plain(len(shape))
    return Layer(hp.gemm, [node], [(a["input"], order)], order, {}, weight, bias)


def _pool(_: Capture, node: Node, a: Arguments) -> Layer:
    if a.get("divisor_override"):
        raise Unmapped("it has a divisor_override")
    layer = _over_maps(hp.max_pool if "dilation" in a else hp.avg_pool, node)
    layer.options = {
        "kernel": _per_axis(a["kernel_size"]),
        "stride": _per_axis(a["stride"] or a["kernel_size"]),
        "padding": _per_axis(a["padding"]),
        "dilation": _per_axis(a.get("dilation", 1)),
        "ceil_mode": bool(a["ceil_mode"]),
    }
    if not a.get("count_include_pad", True):
        layer.options["divisor"] = "exclude_padding"
    return layer


def _adaptive_pool(_: Capture, node: Node, a: Arguments) -> Layer:
    layer = _over_maps(hp.avg_pool, node)
    pairs = list(zip(_example_shape(a["input"])[2:], layer.shape[2:], strict=True))
    if any(size % bins for size, bins in pairs):
        raise Unmapped("its bins differ in size")
    layer.options = {"kernel": tuple(size // bins for size, bins in pairs)}
    return layer


def _mean(_: Capture, node: Node, a: Arguments) -> Layer:
    rank = len(_float_shape(a["input"]))
    axes = sorted(axis % max(rank, 1) for axis in a.get("dim") or ())
    if rank not in (4, 5) or axes != list(range(2, rank)) or not a["keepdim"]:
        raise Unmapped("it is not global pooling")
    layer = _over_maps(hp.avg_pool, node)
    layer.options = {"kernel": _example_shape(a["input"])[2:]}
    return layer


_KINDS = {
    "conv": _conv,
    "conv_transpose": _conv,
    "linear": _linear,
    "max_pool": _pool,
    "avg_pool": _pool,
    "adaptive_avg_pool": _adaptive_pool,
    "mean": _mean,
}


def _over_maps(function: Callable[..., Any], node: Node) -> Layer:
    shape = _float_shape(node.args[0])
    if name_of(node).endswith(f"{len(shape) - 1}d"):
        raise Unmapped("the input has no batch axis")
    if not all(map(is_fixed, (*shape[1:], *_float_shape(node)[1:]))):
        raise Unmapped("a size other than the batch changes from call to call")
    order = tensors.channels_last(len(shape))
    return Layer(function, [node], [(node.args[0], order)], order, {})


def _weights(capture: Capture, a: Arguments) -> tuple[Tensor, Tensor | None]:
    if not (capture.is_constant(a["weight"]) and capture.is_constant(a["bias"])):
        raise Unmapped("the weights change from call to call")
    return capture.constant(a["weight"]), capture.constant(a["bias"])


def _absorb(capture: Capture, layer: Layer, node: Node) -> bool:
    """Make the operation that reads a layer's result part of that layer, if it can be."""
    name, result = name_of(node), layer.nodes[-1]
    if name not in (*_ACTIVATIONS, *_BINARY, "batch_norm", "prelu") or not _alike(node, result):
        return False
    a = arguments(node)
    if name in ("add", "mul") and a["other"] is result:
        a["input"], a["other"] = result, a["input"]
    rest = [value for key, value in a.items() if key != "input"]
    if a["input"] is not result or any(value is result for value in rest):
        return False
    if name in _BINARY:
        plain = a.get("alpha", 1) == 1 and not a.get("rounding_mode")
        return plain and _absorb_binary(capture, layer, name, a["other"])
    if not all(map(capture.is_constant, rest)):
        return False
    a = {key: capture.constant(value) for key, value in a.items() if key != "input"}
    if name in _ACTIVATIONS:
        try:
            step = _ACTIVATIONS[name](a)
        except (TypeError, ValueError):  # bounds that are tensors, for one
            return False
        layer.post += [step] if step else []
        return bool(step)
    if layer.is_linear and len(layer.shape) != 2:
        return False  # what follows works along axis 1, which is not that of the features
    if name == "prelu":
        _append(layer, hp.post.prelu, a["weight"].reshape(-1))
    elif a.get("training") or a["running_var"] is None:
        return False
    else:
        scale = _or(a["weight"], 1) * (a["running_var"].double() + a["eps"]).rsqrt()
        _scale_and_shift(layer, scale, _or(a["bias"], 0) - a["running_mean"] * scale)
    return True


def _absorb_binary(capture: Capture, layer: Layer, name: str, other: Any) -> bool:
    step = getattr(hp.post, name)
    if not capture.is_constant(other):
        if not _alike(other, layer.nodes[0]):
            return False
        layer.reads.append((other, layer.order))
        layer.post.append(step(layer.example(other, layer.order)))
        return True
    value = torch.as_tensor(capture.constant(other), dtype=torch.float32)
    trailing = 0 if layer.is_linear else len(layer.shape) - 2
    along_channels = value.ndim > trailing and value.shape[-1 - trailing] == value.numel()
    if value.numel() > 1 and not along_channels:
        return False
    value = value.reshape(-1).expand(layer.shape[-1 - trailing])
    if name == "mul" and value.isfinite().all():
        _scale_and_shift(layer, value, None)
    elif name == "add":
        _scale_and_shift(layer, None, value)
    else:
        _append(layer, step, _per_channel(layer, value))
    return True


def _scale_and_shift(layer: Layer, scale: Tensor | None, shift: Tensor | None) -> None:
    """Apply a factor and a term for each channel: in the weights, unless a post-op is between."""
    if layer.post:
        for step, value in ((hp.post.mul, scale), (hp.post.add, shift)):
            if value is not None:
                _append(layer, step, _per_channel(layer, value))
        return
    assert layer.weight is not None
    if scale is not None:
        weight, groups = layer.weight, layer.options.get("groups", 1)
        # Transposed weights are (groups, inputs, outputs, taps), and others (outputs, the rest).
        inputs = weight.shape[0] // groups if layer.function is hp.conv_transpose else 1
        factors = scale.float().reshape(groups, 1, -1, 1)
        scaled = weight.reshape(groups, inputs, factors.shape[2], -1) * factors
        layer.weight = scaled.reshape(weight.shape)
        layer.bias = None if layer.bias is None else (layer.bias * scale).float()
    if shift is not None:
        layer.bias = (_or(layer.bias, 0) + shift).float()


def _append(layer: Layer, step: Callable[[Any], Any], operand: Tensor) -> None:
    layer.post_constants.append(operand.float())
    layer.post.append(step(_constant(operand.float())))


def _per_channel(layer: Layer, values: Tensor) -> Tensor:
    return values if layer.is_linear else values.reshape(-1, *[1] * (len(layer.shape) - 2))


def _alike(a: Node, b: Node) -> bool:
    """Whether two values are float32 tensors of one shape at every batch size."""
    try:
        return [*map(str, _float_shape(a))] == [*map(str, _float_shape(b))]
    except Unmapped:
        return False


def _float_shape(node: Node) -> tuple[Any, ...]:
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or (value.dtype, value.device.type) != (torch.float32, "cpu"):
        raise Unmapped("it is not float32 on the CPU")
    if value.layout != torch.strided or 0 in map(example, value.shape):
        raise Unmapped("a tensor is sparse or empty")
    return tuple(value.shape)


def _example_shape(node: Node) -> tuple[int, ...]:
    return tuple(map(example, node.meta["val"].shape))


def _per_axis(value: Any) -> Any:
    """ATen lets a list of one number stand for all axes."""
    if not isinstance(value, list | tuple):
        return value
    if any(isinstance(item, Node) for item in value):
        raise Unmapped("its window changes from call to call")
    return value[0] if len(value) == 1 else tuple(value)


def _logical(stored: NDArray[np.float32], order: Order) -> NDArray[np.float32]:
    return stored.transpose(tensors.inverse(order))


def _constant(tensor: Tensor) -> Any:
    return hp.constant(tensors.array_of(tensor))


def _or(value: Any, default: float) -> Any:
    return default if value is None else value
