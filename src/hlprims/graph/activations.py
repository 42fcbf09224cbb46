"""Recognises activations that an exporter has spelled out.

There are many spellings of GELU alone, so none is matched by its form. A run of arithmetic on one
value is evaluated on probes, and compared with the functions that a single post-op computes.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims import post
from hlprims.graph import ops
from hlprims.graph.ir import Graph, Link, Node, Value
from hlprims.ops import post_reference
from hlprims.ops.pointwise.reference import evaluate

_FAR = np.geomspace(8, 1e38, 60)
PROBES = np.concatenate([-_FAR, np.linspace(-8, 8, 321), _FAR])
KNOWN = [
    *(Link(name) for name in ("gelu", "swish", "hardswish", "hardsigmoid", "mish", "sigmoid")),
    Link("gelu", (True,)),
    Link("swish", (1.702,)),
]
MAX_NODES = 16


def recognise(graph: Graph) -> None:
    curves: dict[Value, tuple[Value, NDArray[Any], list[Node]]] = {}
    """For a function of one value: that value, the function at the probes, and its nodes."""
    readers = graph.readers()

    def root_of(value: Value) -> Value:
        return curves[value][0] if value in curves else value

    for value in graph.values():
        node = value.node
        assert node
        if not (node.op == "elementwise" or node.options.get("function") == "erf"):
            continue
        # A value that is read twice may be the argument, such as a scaled sum before a GELU.
        roots = {root_of(read) for read in node.reads}
        root, *others = roots
        if others or root.data is not None or root.shape != value.shape:
            continue
        given = [curves[read][1] if read in curves else PROBES for read in node.reads]
        nodes = [
            *dict.fromkeys(n for read in node.reads if read in curves for n in curves[read][2]),
            node,
        ]
        if len(nodes) <= MAX_NODES:
            curves[value] = root, _evaluated(node, given), nodes
        if len(nodes) > 1 and value in curves and (link := _known(curves[value][1])):
            is_private = all(
                r and r.node in nodes
                for n in nodes
                for v in n.reads
                if v is not root
                for r in readers[v]
            )
            if is_private:
                value.become(ops.unary(link.name, root, *link.numbers), nodes)
                if link.name not in ("sigmoid", "hardsigmoid"):
                    del curves[value]
                else:
                    curves[value] = root, curves[value][1], [value.node]  # type: ignore[list-item]


def _evaluated(node: Node, given: list[NDArray[Any]]) -> NDArray[Any]:
    if node.op == "pointwise":
        return evaluate("erf", given, "float64")
    (link,) = node.chain
    step = getattr(post, link.name)(*(given[1:] or link.numbers))
    return post_reference.evaluate(step.op, given[0], *given[1:])


def _known(curve: NDArray[Any]) -> Link | None:
    return next((link for link in KNOWN if np.allclose(curve, _curve(link), 1e-6, 2e-6)), None)


@functools.cache
def _curve(link: Link) -> NDArray[Any]:
    return post_reference.evaluate(getattr(post, link.name)(*link.numbers).op, PROBES)
