"""Finds the values in front of a jump, where a change in the last bit may change a result by 1."""

from hlprims.graph.ir import Graph, Node, Value
from hlprims.graph.kinds import kernels
from hlprims.problems.scalar import COMPARISONS, CONVERSIONS

_JUMPS = ("floor", "ceil", "round", "round_to_half", "mod", "fmod", *CONVERSIONS, *COMPARISONS)
_ROUNDING = (kernels.Convolution, kernels.Gemm, kernels.Attention, kernels.RoiAlign)
_ROUNDING += (kernels.Softmax, kernels.LayerNorm, kernels.GroupNorm)  # type: ignore[assignment]
"""Such a layer's own rounding hides that of its input. Any other may hand a whole number on."""


def before_jumps(graph: Graph) -> set[Value]:
    """Return the values that a pass must compute with no more rounding than the model asks for."""
    found: set[Value] = set()
    for value, node in reversed(list(graph.nodes())):
        if is_jump(node) or (value in found and not isinstance(node.op, _ROUNDING)):
            found.update(node.reads)
    return found


def is_jump(node: Node) -> bool:
    return any(link.name in _JUMPS for link in node.chain)
