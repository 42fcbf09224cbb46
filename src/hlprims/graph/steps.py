"""Finds the values in front of a step, where a change in the last bit may change a result by 1."""

from hlprims.graph.ir import VIEWS, Graph, Node, Value
from hlprims.problems.scalar import COMPARISONS

_STEPS = ("floor", "ceil", "round", "round_to_half", "mod", "fmod", "cast", *COMPARISONS)
_EXACT = {*VIEWS, "concat", "pad", "copy", "take", "elementwise", "pointwise"}
_EXACT |= {"max_pool", "avg_pool", "reduce", "resize"}
"""These may hand a whole number on. Any other layer's own rounding hides that of its input."""


def before_steps(graph: Graph) -> set[Value]:
    """Return the values that a pass must compute with no more rounding than the model asks for."""
    found: set[Value] = set()
    for value in reversed(graph.values()):
        assert value.node
        if is_step(value.node) or (value in found and value.op in _EXACT):
            found.update(value.node.reads)
    return found


def is_step(node: Node) -> bool:
    return node.options.get("function") in _STEPS or any(k.name == "round" for k in node.chain)
