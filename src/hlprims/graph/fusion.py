"""Makes any chain or diamond of elementwise steps one expression, in the kernel before it.

In an expression value 0 is the kernel's own, and the result of link i is value i + 1.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hlprims.graph.ir import Graph, Link, Node, Value, constant
from hlprims.graph.kinds.kernels import Elementwise, Kernel
from hlprims.problems.scalar import computed_type, is_light

MAX_CHAIN = 24
_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


def fuse_post_ops(graph: Graph) -> None:
    """Leave casts, comparisons and integers apart, for the passes that change a layer's type."""
    # A layer in bytes takes a residual only with the quantisation after it, which it then has.
    for _ in range(2):
        fuse(graph, _are_post_ops)


def fuse(graph: Graph, may_fuse: Callable[[Value, Value], bool] = lambda *_: True) -> None:
    readers = {value: set(each) for value, each in graph.readers().items()}
    places = {value: i for i, value in enumerate(graph.values())}
    for value in places:
        while (node := value.node) and isinstance(node.op, Elementwise) and node.chain:
            sources = [v for v in node.reads if v in places and readers[v] == {value}]
            # A layer comes last, and of two the later one, so that neither result waits long.
            sources.sort(key=lambda v: (not isinstance(v.op, Elementwise), -places[v]))
            tried = ((v, _fused(v, node, value)) for v in sources if may_fuse(v, value))
            source, fused = next((pair for pair in tried if pair[1]), (value, None))
            if not (fused and source.node):
                break
            value.node = fused
            for read in source.node.reads:
                readers[read].discard(source)
                readers[read].add(value)


def pass_scales(graph: Graph) -> None:
    """Make a lone number's factor an operand, or each layer's scale would have its own kernel."""
    for value, node in graph.nodes():
        if isinstance(node.op, Elementwise) and value.size == 1 and value.dtype == "float32":
            node.chain = [
                link._replace(numbers=(), operand=constant(link.numbers[0], np.float32))
                if link.name == "mul" and link.numbers
                else link
                for link in node.chain
            ]


def _are_post_ops(source: Value, result: Value) -> bool:
    links = (link for each in (source, result) if each.node for link in each.node.chain)
    is_alike = source.dtype == result.dtype or result.scale
    return bool(is_alike) and all(link.is_post_op for link in links)


def _fused(source: Value, reader: Node, result: Value) -> Node | None:
    node = source.node
    if not (node and isinstance(node.op, Kernel) and node.op.takes_chain):
        return None
    is_slopes = any(k.name == "prelu" and k.operand is source for k in reader.chain)
    if source.shape != result.shape or is_slopes or len(node.chain + reader.chain) > MAX_CHAIN:
        return None
    first, is_typed = node.chain, not all(link.is_post_op for link in node.chain + reader.chain)
    if source.scale:
        if not result.scale:
            return None
        # It rounds and saturates as if it had stored its bytes, but keeps them in registers.
        (scale, zero_point), ends = source.scale, np.iinfo(source.dtype)
        numbers = scale, ends.min - zero_point, ends.max - zero_point
        first = [*first[:-1], first[-1]._replace(name="round_to_step", numbers=numbers)]
        # A long chain waits on itself in a layer, where `elementwise` interleaves several vectors.
        is_lengthened = _is_light(node.chain) and not _is_light([*first, *reader.chain])
        if is_lengthened and not isinstance(node.op, Elementwise):
            return None
    elif source.dtype == "bfloat16" and is_typed and [k.name for k in first[-1:]] != ["cast"]:
        first = [*first, Link("cast", dtype="bfloat16")]  # A comparison sees the rounded number.
    chain = _compact([*_absolute(first), *_reading(reader, source, len(first))])
    fused = replace(node, chain=chain, origins=[*dict.fromkeys(node.origins + reader.origins)])
    may_differ = is_typed or (source.dtype != result.dtype and not result.scale)
    if may_differ and fused.op.result(fused)[1] != result.dtype:
        fused.chain.append(Link("cast", dtype=result.dtype))
    return fused


def _is_light(chain: Sequence[Link]) -> bool:
    return is_light(tuple(link.op for link in chain))


def _absolute(chain: Sequence[Link]) -> list[Link]:
    return [k._replace(reads=tuple(i % (at + 1) for i in k.reads)) for at, k in enumerate(chain)]


def _reading(reader: Node, source: Value, place: int) -> list[Link]:
    """Return an elementwise node's links as they follow an expression whose value is `source`."""
    (x,), links = reader.inputs, list[Link]()
    if x is not source:
        links.append(Link("load", (), x, (), "float32" if x.scale else computed_type(x.dtype)))
    start = place + len(links)
    for link in _absolute(reader.chain):
        reads = tuple(start + i for i in link.reads) + (place,) * (link.operand is source)
        links.append(
            link._replace(reads=reads, operand=None if link.operand is source else link.operand)
        )
    return links


def _compact(chain: Sequence[Link]) -> list[Link]:
    """Make an array that is loaded for one link its operand, so that plain chains stay plain."""
    links, uses = dict(enumerate(chain, 1)), Counter(i for link in chain for i in link.reads)
    loads = {i: k.operand for i, k in links.items() if k.name == "load" and uses[i] == 1}
    for i, link in list(links.items()):
        reads = link.reads
        if link.name in _COMMUTATIVE and reads[0] in loads and not loads.get(reads[-1]):
            reads = reads[::-1]
        if len(reads) > 1 and not link.operand and (operand := loads.get(reads[-1])):
            links[i] = link._replace(reads=reads[:-1], operand=operand)
            del links[reads[-1]]
    places = {old: new for new, old in enumerate([0, *links])}
    moved = [tuple(places[i] for i in link.reads) for link in links.values()]
    return [
        link._replace(reads=(-1,) if reads == (at,) else reads)
        for at, (link, reads) in enumerate(zip(links.values(), moved, strict=True))
    ]
