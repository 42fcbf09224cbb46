"""Folds into a layer what needs no work of its own: pads, and each channel's factor and term."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph import ops
from hlprims.graph.ir import Graph, Link, Node, Value, constant
from hlprims.graph.jumps import before_jumps
from hlprims.graph.kinds import kernels
from hlprims.graph.kinds.kernels import AvgPool, Conv, Convolution, ConvTranspose, Gemm, MaxPool
from hlprims.graph.kinds.memory import Pad, Reshape
from hlprims.problems import dims


def fold_pads(graph: Graph) -> None:
    """A window takes over the pad before it, if it would pad alike. Others are concatenations."""
    for value, node in graph.nodes():
        window = node.op
        padded = node.inputs[0].node if isinstance(window, Conv | MaxPool | AvgPool) else None
        if padded and isinstance(padded.op, Pad) and (both := _with_pad(window, padded.op)):
            inputs = [padded.inputs[0], *node.inputs[1:]]
            value.node = Node(both, inputs, origins=padded.origins + node.origins)
    for value, node in graph.nodes():
        if isinstance(node.op, Pad):
            value.become(ops.filled(node.inputs[0], node.op.pads, node.op.fill))


def _with_pad(window: Any, pad: Pad) -> Any:
    if pad.pads[:2] != ((0, 0),) * 2 or not all(map(dims.are_fixed, pad.pads)):
        return None
    if isinstance(window.padding, str) or getattr(window, "ceil_mode", False):
        return None
    if pad.fill != (-math.inf if isinstance(window, MaxPool) else 0):
        return None
    if isinstance(window, AvgPool):
        if window.divisor == "exclude_padding" and np.any(window.padding):
            return None
        window = replace(window, divisor="include_padding")
    both = np.broadcast_to(window.padding, (len(pad.pads) - 2, 2)) + pad.pads[2:]
    return replace(window, padding=[tuple(pair) for pair in both.tolist()])


def fold_rows(graph: Graph) -> None:
    """A stack of free sizes times one matrix or vector is one tall product, with full tiles."""
    for value, node in graph.nodes():
        if not isinstance(node.op, Gemm) or dims.are_fixed(node.inputs[0].shape[:-1]):
            continue
        x, *weights = node.inputs
        if weights[0].ndim == 2:
            _on_rows(value, node, weights)
        elif weights[0].ndim == 1 < value.ndim and len(node.reads) == 2:
            _as_tall(value, rows := (value.size,), replace(node, inputs=[_tall(x, rows), *weights]))


def lift_over_reshapes(graph: Graph) -> None:
    """Some models make a product's rows a stack again before its activation or its residual."""
    tall = {value for value in graph.values() if isinstance(value.op, Gemm | kernels.LowBitGemm)}
    for value, node in graph.nodes():
        sources = (v.node.inputs[0] for v in node.reads if v.node and isinstance(v.op, Reshape))
        rows = (math.prod(value.shape[:-1]), *value.shape[-1:])
        is_product = any(v in tall and v.shape == rows for v in sources)
        if isinstance(node.op, kernels.Elementwise) and is_product:
            _on_rows(value, node, [])
            if value.node and value.node is not node:
                tall.update(value.node.inputs)


def _on_rows(value: Value, node: Node, weights: list[Value]) -> None:
    stack, x = value.shape[:-1], node.inputs[0]
    arrays = [x, *(link.operand for link in node.chain if link.operand)]
    is_even = all(each.shape[:-1] == stack or _is_row(each) for each in arrays)
    if len(stack) > 1 and is_even and all(link.name != "prelu" for link in node.chain):
        shape = (math.prod(stack), value.shape[-1])
        tall = {v: _tall(v, shape[:1] * (v.shape[:-1] == stack)) for v in arrays}
        chain = [k._replace(operand=k.operand and tall[k.operand]) for k in node.chain]
        _as_tall(value, shape, replace(node, inputs=[tall[x], *weights], chain=chain))


def _as_tall(value: Value, shape: tuple[int, ...], node: Node) -> None:
    source = replace(value, first_shape=shape, node=node)
    value.node = Node(Reshape(value.shape), [source], origins=node.origins)


def _is_row(value: Value) -> bool:
    return all(size == 1 for size in value.shape[:-1])


def _tall(value: Value, rows: tuple[int, ...]) -> Value:
    shape = (*rows, *value.shape[-1:])
    return ops.apply(Reshape(shape), value) if value.scale else ops.reshape(value, shape)


def fold_affine(graph: Graph) -> None:
    """This is all that is left of a batch norm, a layer scale or a separate bias."""
    readers, exact = graph.readers(), before_jumps(graph)
    for value, node in graph.nodes():
        if value in exact or not isinstance(node.op, kernels.Elementwise):
            continue
        if not (layer := node.inputs[0]).node or len(readers[layer]) > 1:
            continue
        if layer.shape != value.shape or len(node.chain) != 1 or layer.node.chain:
            continue
        if not node.chain[0].is_post_op:
            continue
        axes = _channel_axes(layer)
        if (
            axes
            and (terms := _terms(node.chain[0], layer, axes))
            and (made := _folded(layer, *terms))
        ):
            value.become(made, [layer.node])


def _channel_axes(layer: Value) -> tuple[int, ...]:
    assert layer.node
    if any(parameter.data is None for parameter in layer.node.inputs[1:]):
        return ()
    if isinstance(layer.op, Gemm):
        return (layer.ndim - 1,) * (layer.node.inputs[1].ndim == 2)
    if isinstance(layer.op, kernels.LayerNorm):
        return tuple(range(layer.op.axis % layer.ndim, layer.ndim))
    return (1,) * isinstance(layer.op, Convolution | kernels.GroupNorm)


def _terms(link: Link, layer: Value, axes: tuple[int, ...]) -> tuple[Any, Any] | None:
    """Return a post-op as a factor and a term for each channel, of which one is None."""
    data = link.operand.data if link.operand else link.numbers[0] if link.numbers else None
    if link.name not in ("add", "sub", "mul", "div") or data is None:
        return None
    shape = (1,) * (layer.ndim - np.ndim(data)) + np.shape(data)
    if any(size > 1 for axis, size in enumerate(shape) if axis not in axes):
        return None
    numbers = np.asarray(data, np.float64).reshape([shape[axis] for axis in axes])
    numbers = np.broadcast_to(numbers, [layer.shape[axis] for axis in axes])
    if link.name in ("add", "sub"):
        return None, numbers if link.name == "add" else -numbers
    is_tame = np.all(np.isfinite(numbers)) and (link.name == "mul" or np.all(abs(numbers) > 1e-30))
    return (numbers if link.name == "mul" else 1 / numbers, None) if is_tame else None


def _folded(layer: Value, factor: Any, term: Any) -> Value | None:
    node = layer.node
    assert node
    shape = np.shape(term if factor is None else factor)
    weight = node.inputs[1] if len(node.inputs) > 1 else constant(np.ones(shape, np.float32))
    bias = node.inputs[2].data if len(node.inputs) > 2 else None
    assert weight.data is not None
    if factor is not None:
        if weight.bytes or weight.dtype != "float32":
            return None  # Narrow weights would be rounded a second time.
        weight = constant(_scaled(weight.data, factor.astype(np.float32), node))
        bias = None if bias is None else bias * factor
    else:
        bias = term if bias is None else bias.astype(np.float64) + term
    inputs = [node.inputs[0], weight, *([] if bias is None else [constant(bias, np.float32)])]
    op = Gemm(beta=1) if isinstance(node.op, Gemm) and bias is not None else node.op
    return replace(layer, node=replace(node, op=op, inputs=inputs))


def _scaled(weight: NDArray[Any], factor: NDArray[Any], node: Node) -> Any:
    if not isinstance(node.op, Convolution):
        return weight * factor
    # Transposed weights are (groups, inputs, outputs, taps), and others (outputs, the rest).
    groups = node.op.groups
    inputs, factor = (
        len(weight) // groups if isinstance(node.op, ConvTranspose) else 1,
        factor.reshape(groups, 1, -1, 1),
    )
    return (weight.reshape(groups, inputs, factor.shape[2], -1) * factor).reshape(weight.shape)
