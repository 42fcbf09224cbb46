"""Makes each elementwise step a post-op of the kernel before it, or else part of one chain."""

from dataclasses import replace

import numpy as np

from hlprims.graph.ir import Graph, Link, Node, Value
from hlprims.graph.kinds.kernels import Elementwise, Kernel

MAX_CHAIN = 16
_SUMS = ("add", "clip", "quantize")
COMMUTATIVE = ("add", "mul", "maximum", "minimum")


def fuse(graph: Graph) -> None:
    _fuse_once(graph)
    # A layer in bytes takes a residual only with the quantisation after it, which it now has.
    _fuse_once(graph)


def _fuse_once(graph: Graph) -> None:
    readers, values = graph.readers(), graph.values()
    place = {value: i for i, value in enumerate(values)}
    for value in values:
        node = value.node
        if not (node and isinstance(node.op, Elementwise) and node.chain):
            continue
        ways, first = [(node.inputs[0], node.chain)], node.chain[0]
        if first.name in COMMUTATIVE and first.operand:
            ways.append((first.operand, [first._replace(operand=node.inputs[0]), *node.chain[1:]]))
        # Of two producers the later one takes the sum, so that neither result waits long.
        for source, chain in sorted(ways, key=lambda way: -place.get(way[0], -1)):
            if (
                len(readers[source]) == 1
                and source.shape == value.shape
                and (fused := _fused(source, chain, value))
            ):
                origins = list(dict.fromkeys(fused.origins + node.origins))
                value.node = replace(fused, origins=origins)
                break


def _fused(source: Value, chain: list[Link], result: Value) -> Node | None:
    node = source.node
    if not (node and isinstance(node.op, Kernel) and node.op.takes_chain):
        return None
    if len(node.chain) + len(chain) > MAX_CHAIN:
        return None
    if not source.scale:
        is_alike = source.dtype == result.dtype or result.scale
        return replace(node, chain=node.chain + chain) if is_alike else None
    if (
        isinstance(node.op, Elementwise)
        or not result.scale
        or any(k.name not in _SUMS for k in chain)
    ):
        return None
    # The layer rounds and saturates as if it had stored its bytes, but keeps them in registers.
    (scale, zero_point), ends = source.scale, np.iinfo(source.dtype)
    limits = (ends.min - zero_point, ends.max - zero_point)
    rounding = [Link("div", (scale,)), Link("round"), Link("clip", limits), Link("mul", (scale,))]
    return replace(node, chain=[*node.chain[:-1], *rounding, *chain])
