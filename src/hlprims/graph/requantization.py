"""Takes the division out of layers that go from bytes to bytes.

Even as a multiplication it is a quarter of a short layer's post-ops. So the weights' scales, the
bias and the post-ops are restated in steps of the result, and `quantize` has only to round. Layers
that differed in nothing but that scale then share a kernel, too.
"""

from dataclasses import replace

import numpy as np

from hlprims.engine.arrays import Quantized
from hlprims.graph.ir import Graph, Link, Node, Retype, constant
from hlprims.graph.kinds.kernels import Convolution, Gemm

_DIVISIONS = ("div", "round_to_step", "quantize")
_USUAL = (2.0**-40, 2.0**40)
"""Among scales in this range, no product or quotient of three leaves float32's normal numbers."""


def fold_scales(graph: Graph) -> None:
    for _, node in graph.nodes():
        if not isinstance(node.op, Convolution | Gemm) or not node.inputs[0].scale:
            continue
        if any(link.reads != (-1,) for link in node.chain):
            continue
        # Each division moves back past what can be restated, to a factor or else to the weights.
        chain: list[Link] = []
        for link in node.chain:
            start = max((i + 1 for i, k in enumerate(chain) if not _is_homogeneous(k)), default=0)
            step = link.numbers[0] if link.name in _DIVISIONS and link.numbers else 0
            factor = chain[start - 1] if start and chain[start - 1].name == "mul" else None
            can_move = factor.numbers if factor else not start
            if can_move and _can_fold(node, chain, step):
                chain[start:] = [_in_steps(each, step) for each in chain[start:]]
                if factor:
                    chain[start - 1] = Link("mul", (factor.numbers[0] / step,))
                else:
                    _divide_weights(node, step)
                chain += _without_division(link)
            else:
                chain.append(link)
        node.chain = [*chain[:-2], chain[-1]] if _only_saturates(*chain[-2:]) else chain


def _only_saturates(*links: Link) -> bool:
    """Whether these are a ReLU or a clip, and a quantisation that has the same limits anyway."""
    match links:
        case [Link("relu", () | (0,)), Link("quantize", (1, zero_point, dtype))]:
            low, high = 0, np.inf
        case [Link("clip", (low, high)), Link("quantize", (1, zero_point, dtype))]:
            pass
        case _:
            return False
    ends = np.iinfo(dtype)
    return bool(np.rint(low) + zero_point <= ends.min and np.rint(high) + zero_point >= ends.max)


def _without_division(link: Link) -> list[Link]:
    """Return the rest of a link. A factor at its end can take the next division."""
    step, *others = link.numbers
    if link.name == "round_to_step":
        return [Link("round"), Link("clip", tuple(others)), Link("mul", (step,))]
    return [Link("quantize", (1.0, *others))] * (link.name == "quantize")


def _divide_weights(node: Node, step: float) -> None:
    x, weights, *bias = node.inputs
    old = weights.bytes
    assert old
    scaled = Quantized(old.data, np.divide(old.scale, step), old.zero_point, old.axis)
    node.inputs = [x, replace(weights, bytes=scaled)]
    node.inputs += [constant(np.asarray(each.data) / step, "float32") for each in bias]


def _can_fold(node: Node, links: list[Link], step: float) -> bool:
    x, weights, *bias = node.inputs
    assert weights.bytes
    activations = [x, *(link.operand for link in links if link.operand)]
    given = (each.scale[0] for each in activations if each.scale)
    scales = np.hstack([weights.bytes.scale, step, *given])
    is_usual = _USUAL[0] < scales.min() and scales.max() < _USUAL[1]
    is_rounded = any(link.name == "quantize" for link in node.chain)
    return is_usual and is_rounded and all(each.data is not None for each in bias)


def _is_homogeneous(link: Link) -> bool:
    """Whether a post-op can be restated in other units."""
    if link.operand:
        return link.name == "add" and bool(link.operand.scale)
    return link.name in ("relu", "clip")


def _in_steps(link: Link, step: float) -> Link:
    if link.operand and link.operand.scale:
        scale, zero_point = link.operand.scale
        view = Node(Retype(), [link.operand])
        operand = replace(link.operand, node=view, data=None, scale=(scale / step, zero_point))
        return link._replace(operand=operand)
    if link.name == "clip":
        return link._replace(numbers=tuple(limit / step for limit in link.numbers))
    return link
