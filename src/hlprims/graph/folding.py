"""Folds into a layer what needs no work of its own: pads, and each channel's factor and term."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph import ops
from hlprims.graph.ir import Graph, Link, Node, Value, constant
from hlprims.graph.steps import before_steps


def fold_pads(graph: Graph) -> None:
    """A window takes over the pad before it, if it would pad alike. Others are concatenations."""
    for value in graph.values():
        node = value.node
        assert node
        if (
            not (padded := node.inputs[0].node)
            or padded.op != "pad"
            or not _pads_alike(node, padded)
        ):
            continue
        own = np.broadcast_to(node.options["padding"], (value.ndim - 2, 2))
        both = [tuple(pair) for pair in (own + padded.options["pads"][2:]).tolist()]
        inputs, options = [padded.inputs[0], *node.inputs[1:]], node.options | {"padding": both}
        if node.op == "avg_pool":
            options["divisor"] = "include_padding"
        value.node = replace(
            node, inputs=inputs, options=options, origins=padded.origins + node.origins
        )
    for value in graph.values():
        if value.node and value.op == "pad":
            value.become(ops.filled(value.node.inputs[0], **value.node.options))


def _pads_alike(node: Node, padded: Node) -> bool:
    options, fill = node.options, padded.options["fill"]
    if node.op not in ("conv", "max_pool", "avg_pool") or np.any(padded.options["pads"][:2]):
        return False
    if isinstance(options["padding"], str) or options.get("ceil_mode"):
        return False
    excludes = options.get("divisor") == "exclude_padding" and np.any(options["padding"])
    return bool(fill == (-math.inf if node.op == "max_pool" else 0)) and not excludes


def fold_affine(graph: Graph) -> None:
    """This is all that is left of a batch norm, a layer scale or a separate bias."""
    readers, exact = graph.readers(), before_steps(graph)
    for value in (value for value in graph.values() if value not in exact):
        node = value.node
        assert node
        layer = node.inputs[0]
        if node.op != "elementwise" or not layer.node or len(readers[layer]) > 1:
            continue
        if layer.shape != value.shape or len(node.chain) != 1 or layer.node.chain:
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
    if layer.op == "gemm":
        return (layer.ndim - 1,) * (layer.node.inputs[1].ndim == 2)
    if layer.op == "layer_norm":
        return tuple(range(layer.node.options["axis"] % layer.ndim, layer.ndim))
    return (1,) * (layer.op in ("conv", "conv_transpose", "group_norm"))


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
    options = node.options | ({"beta": 1} if node.op == "gemm" and bias is not None else {})
    return replace(layer, node=replace(node, inputs=inputs, options=options))


def _scaled(weight: NDArray[Any], factor: NDArray[Any], node: Node) -> Any:
    if node.op not in ("conv", "conv_transpose"):
        return weight * factor
    # Transposed weights are (groups, inputs, outputs, taps), and others (outputs, the rest).
    groups = node.options["groups"]
    inputs, factor = (
        len(weight) // groups if node.op == "conv_transpose" else 1,
        factor.reshape(groups, 1, -1, 1),
    )
    return (weight.reshape(groups, inputs, factor.shape[2], -1) * factor).reshape(weight.shape)
