"""Takes the division out of layers that go from bytes to bytes.

It costs more than all the rest of a short layer's post-ops. So the weights' scales, the bias and
the post-ops are restated in steps of the result, and `quantize` has only to round. Layers that
differed in nothing but that scale then share a kernel, too.
"""

from dataclasses import replace

import numpy as np

from hlprims.engine.arrays import Quantized
from hlprims.graph.ir import Graph, Link, Node, constant

_USUAL = (2.0**-40, 2.0**40)
"""Among scales in this range, no product or quotient of three leaves float32's normal numbers."""


def fold_scales(graph: Graph) -> None:
    for value in graph.values():
        node = value.node
        assert node
        if not _can_fold(node):
            continue
        (x, weights, *bias), (*links, last) = node.inputs, node.chain
        step, *rest = last.numbers
        assert weights.bytes
        old = weights.bytes
        scaled = Quantized(old.data, np.divide(old.scale, step), old.zero_point, old.axis)
        node.inputs = [x, replace(weights, bytes=scaled)]
        node.inputs += [constant(np.asarray(each.data) / step, "float32") for each in bias]
        node.chain = [*(_in_steps(link, step) for link in links), Link("quantize", (1.0, *rest))]


def _can_fold(node: Node) -> bool:
    if not (node.op in ("conv", "conv_transpose", "gemm") and node.inputs[0].scale and node.chain):
        return False
    (x, weights, *bias), (*links, last) = node.inputs, node.chain
    if not (weights.bytes and last.name == "quantize" and all(map(_is_homogeneous, links))):
        return False
    activations = [x, *(link.operand for link in links if link.operand)]
    given = (each.scale[0] for each in activations if each.scale)
    scales = np.hstack([weights.bytes.scale, last.numbers[0], *given])
    is_usual = _USUAL[0] < scales.min() and scales.max() < _USUAL[1]
    return is_usual and all(each.data is not None for each in bias)


def _is_homogeneous(link: Link) -> bool:
    """Whether a post-op can be restated in other units."""
    if link.operand:
        return link.name == "add" and bool(link.operand.scale)
    return link.name in ("relu", "clip")


def _in_steps(link: Link, step: float) -> Link:
    if link.operand and link.operand.scale:
        scale, zero_point = link.operand.scale
        view = Node("retype", [link.operand])
        operand = replace(link.operand, node=view, data=None, scale=(scale / step, zero_point))
        return link._replace(operand=operand)
    if link.name == "clip":
        return link._replace(numbers=tuple(limit / step for limit in link.numbers))
    return link
