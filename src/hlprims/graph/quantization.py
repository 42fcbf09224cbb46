"""Keeps a model in 8 bits from layer to layer, given pairs of quantise and dequantise.

Both become elementwise nodes. A dequantisation is one with no post-ops: it moves down past views
and maxima, and then disappears into any reader that can take the bytes.
"""

from dataclasses import replace

import numpy as np

from hlprims.graph import matching, ops
from hlprims.graph.ir import Alias, Graph, Link, Node, Retype, Value, name_nodes
from hlprims.graph.kinds.kernels import (
    AvgPool,
    Conv,
    Convolution,
    Elementwise,
    Gemm,
    MaxPool,
    Resize,
)
from hlprims.graph.kinds.memory import Concat, Dequantize, Quantize
from hlprims.problems import types

_WIDENED = matching.node("cast", matching.Pattern("x"))
_POOLED = matching.node("cast", matching.node(MaxPool, _WIDENED).named("pooled")).named("y")


def keep_bytes(graph: Graph) -> None:
    matching.rewrite(graph, _POOLED, _pooled_bytes)
    _make_unsigned(graph)
    for value, node in graph.nodes():
        match node.op:
            case Dequantize(scale, zero_point):
                source = _retyped(node.inputs[0], (scale, zero_point))
                value.node = Node(Elementwise(), [source], origins=node.origins)
            case Quantize(scale, zero_point, dtype):
                made = _quantized(node.inputs[0], (scale, zero_point), dtype)
                name_nodes([made], *node.origins[:1])
                value.node = Node(Retype(), [made])  # To any other reader these are just integers.
            case _ if node.inputs:
                _read_bytes(value, node)


def _pooled_bytes(x: Value, pooled: Value, y: Value) -> Value | None:
    """Plain bytes, as between QLinear operators, are pooled as numbers with a scale of 1."""
    if not (x.dtype == y.dtype in types.BYTES and pooled.dtype == "float32" and pooled.op):
        return None
    made = ops.quantize(ops.apply(pooled.op, ops.dequantize(x, 1, 0)), 1, 0, y.dtype)
    name_nodes([made], *(pooled.node.origins if pooled.node else ()))
    return made


def _retyped(integers: Value, scale: tuple[float, int]) -> Value:
    if integers.node and integers.op == Retype() and integers.node.inputs[0].scale == scale:
        return integers.node.inputs[0]
    return Value(integers.shape, integers.dtype, Node(Retype(), [integers]), scale=scale)


def _make_unsigned(graph: Graph) -> None:
    """The instructions multiply uint8 data, so int8 that is only dequantised is moved up by 128."""
    for value, readers in graph.readers().items():
        is_private = all(reader and isinstance(reader.op, Dequantize) for reader in readers)
        if (
            value.node
            and isinstance(op := value.op, Quantize)
            and op.dtype == "int8"
            and is_private
        ):
            value.dtype, value.node.op = "uint8", Quantize(op.scale, op.zero_point + 128, "uint8")
            for node in (each.node for each in readers if each and each.node):
                assert isinstance(node.op, Dequantize)
                node.op = replace(node.op, zero_point=node.op.zero_point + 128)


def _bytes_of(value: Value) -> Value | None:
    node = value.node
    is_bare = node and node.op == Elementwise() and not node.chain
    return node.inputs[0] if node and is_bare and node.inputs[0].scale else None


def _read_bytes(value: Value, node: Node) -> None:
    source = _bytes_of(node.inputs[0])
    node.chain = [
        k._replace(operand=k.operand and (_bytes_of(k.operand) or k.operand)) for k in node.chain
    ]
    if node.op == Elementwise():
        node.inputs = [source or node.inputs[0]]
    elif source and isinstance(node.op, Convolution | Gemm) and _has_exact_sums(node):
        weights = node.inputs[1]
        assert weights.bytes
        stored = Value(
            weights.shape,
            weights.bytes.dtype.name,
            data=np.asarray(weights.bytes.data),
            bytes=weights.bytes,
        )
        node.inputs[:2] = source, stored
    elif source and only_selects(node):
        moved = Value(value.shape, source.dtype, replace(node, inputs=[source]), scale=source.scale)
        value.node = Node(Elementwise(), [moved])


def only_selects(node: Node) -> bool:
    """Whether each result is one of the input's elements. A window on padding alone gives -inf."""
    if not isinstance(op := node.op, MaxPool):
        return isinstance(op, Alias) or (isinstance(op, Resize) and op.mode == "nearest")
    fits = isinstance(op.padding, str) or np.all(op.padding < np.reshape(op.kernel, (-1, 1)))
    return bool(fits and np.all(np.less_equal(op.dilation, node.inputs[0].shape[2:])))


def _has_exact_sums(node: Node) -> bool:
    weights = node.inputs[1]
    axis = weights.ndim - 1 if isinstance(node.op, Gemm) else 0 if isinstance(node.op, Conv) else 1
    if not weights.bytes or weights.bytes.axis not in (None, axis) or weights.ndim < 2:
        return False
    return weights.size // weights.shape[axis] < types.MAX_QUANTIZED_TERMS


def _quantized(value: Value, scale: tuple[float, int], dtype: str) -> Value:
    def is_alike(source: Value | None) -> bool:
        return bool(source and (source.scale, source.dtype) == (scale, dtype))

    node, made = value.node, Value(value.shape, dtype, scale=scale)
    if is_alike(source := _bytes_of(value)):
        assert source
        return source
    if node and isinstance(node.op, Concat):
        parts = [_quantized(part, scale, dtype) for part in node.inputs]
        name_nodes(parts, *node.origins[:1])
        made.node = replace(node, inputs=parts)
    elif node and isinstance(node.op, AvgPool | Resize) and is_alike(_bytes_of(node.inputs[0])):
        made.node = replace(node, inputs=[_bytes_of(node.inputs[0]) or value])
    else:
        made.node = Node(
            Elementwise(), [source or value], chain=[Link("quantize", (*scale, dtype))]
        )
    return made
