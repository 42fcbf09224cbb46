"""Keeps a model in 8 bits from layer to layer, given pairs of quantise and dequantise.

Both become elementwise nodes. A dequantisation is one with no post-ops: it moves down past views
and maxima, and then disappears into any reader that can take the bytes.
"""

from dataclasses import replace

import numpy as np

from hlprims.graph.ir import VIEWS, Graph, Link, Node, Value, credit
from hlprims.problems import types


def keep_bytes(graph: Graph) -> None:
    _make_unsigned(graph)
    for value in graph.values():
        node = value.node
        assert node
        if node.op == "dequantize":
            source, scale = node.inputs[0], node.options["scale"]
            value.node = Node("elementwise", [_retyped(source, scale)], origins=node.origins)
        elif node.op == "quantize":
            made = _quantized(node.inputs[0], node.options["scale"], value.dtype)
            credit([made], *node.origins[:1])
            value.node = Node("retype", [made])  # To any other reader these are just integers.
        else:
            _read_bytes(value, node)


def _retyped(integers: Value, scale: tuple[float, int]) -> Value:
    if integers.node and integers.op == "retype" and integers.node.inputs[0].scale == scale:
        return integers.node.inputs[0]
    return Value(integers.shape, integers.dtype, Node("retype", [integers]), scale=scale)


def _make_unsigned(graph: Graph) -> None:
    """The instructions multiply uint8 data, so int8 that is only dequantised is moved up by 128."""
    for value, readers in graph.readers().items():
        is_private = all(reader and reader.op == "dequantize" for reader in readers)
        if value.op == "quantize" and value.dtype == "int8" and is_private:
            value.dtype = "uint8"
            for node in (each.node for each in (value, *readers) if each and each.node):
                scale, zero_point = node.options["scale"]
                node.options["scale"] = scale, zero_point + 128


def _bytes_of(value: Value) -> Value | None:
    node = value.node
    is_bare = node and node.op == "elementwise" and not node.chain
    return node.inputs[0] if node and is_bare and node.inputs[0].scale else None


def _read_bytes(value: Value, node: Node) -> None:
    source = _bytes_of(node.inputs[0])
    if node.op == "elementwise":
        node.inputs = [source or node.inputs[0]]
        node.chain = [
            k._replace(operand=k.operand and (_bytes_of(k.operand) or k.operand))
            for k in node.chain
        ]
    elif source and node.op in ("conv", "conv_transpose", "gemm") and _has_exact_sums(node, value):
        weights = node.inputs[1]
        assert weights.bytes
        stored = Value(
            weights.shape,
            weights.bytes.dtype.name,
            data=np.asarray(weights.bytes.data),
            bytes=weights.bytes,
        )
        node.inputs[:2] = source, stored
    elif source and _only_selects(node):
        moved = Value(value.shape, source.dtype, replace(node, inputs=[source]), scale=source.scale)
        value.node = Node("elementwise", [moved])


def _only_selects(node: Node) -> bool:
    """Whether each result is one of the input's elements. A window on padding alone gives -inf."""
    if node.op != "max_pool":
        return node.op in VIEWS or "nearest" in node.options.get("how", ())
    padding, dilation = node.options.get("padding", 0), node.options.get("dilation", 1)
    fits = isinstance(padding, str) or np.all(padding < np.reshape(node.options["kernel"], (-1, 1)))
    return bool(fits and np.all(np.less_equal(dilation, node.inputs[0].shape[2:])))


def _has_exact_sums(node: Node, result: Value) -> bool:
    weights = node.inputs[1]
    axis = {"conv": 0, "conv_transpose": 1, "gemm": weights.ndim - 1}[node.op]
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
    if node and node.op == "concat":
        parts = [_quantized(part, scale, dtype) for part in node.inputs]
        credit(parts, *node.origins[:1])
        made.node = replace(node, inputs=parts)
    elif node and node.op in ("avg_pool", "resize") and is_alike(_bytes_of(node.inputs[0])):
        made.node = replace(node, inputs=[_bytes_of(node.inputs[0]) or value])
    else:
        made.node = Node(
            "elementwise", [source or value], chain=[Link("quantize", (*scale, dtype))]
        )
    return made
