"""Computes once what several layers each work out alike, such as a mask or a table's rows."""

from collections.abc import Hashable

from hlprims.graph.ir import Alias, Graph, Sizes, Value
from hlprims.graph.kinds.control import Builtin, Result
from hlprims.graph.kinds.kernels import Broadcast, Elementwise, Reduce, Take

_SHARED = (Alias, Broadcast, Elementwise, Reduce, Result, Sizes, Take)
"""Products are seldom repeated, and a builtin need not give the same result twice."""


def share(graph: Graph) -> None:
    """It comes after fusion, which a value with several readers would hinder."""
    firsts: dict[Hashable, Value] = {}
    same: dict[Value, Value] = {}

    def first(value: Value) -> Value:
        if (data := value.data) is None or value.bytes or value.scale:
            return same.get(value, value)
        # Each layer has its own view of a table.
        elements = data.tobytes() if data.size == 1 else (data.ctypes.data, data.strides)
        return firsts.setdefault((value.shape, value.dtype, elements), value)

    for value, node in graph.nodes():
        node.inputs = list(map(first, node.inputs))
        node.chain = [k._replace(operand=k.operand and first(k.operand)) for k in node.chain]
        op = node.op
        if isinstance(op, _SHARED) or (isinstance(op, Builtin) and op.name == "iota"):
            # As text, 0.0 and -0.0 differ.
            links = (link._replace(numbers=(repr(link.numbers),)) for link in node.chain)
            key = repr(op), value.dtype, value.scale, *node.inputs, *links
            same[value] = firsts.setdefault(key, value)
