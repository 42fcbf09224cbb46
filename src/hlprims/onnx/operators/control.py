"""Branches and loops. `around` has the values that the subgraphs read from outside."""

from collections.abc import Callable, Sequence

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.onnx.operators.table import operator

Subgraph = Callable[[Sequence[Value]], Sequence[Value]]
"""It takes its own inputs, and then those around it."""


@operator("If")
def _if(
    condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, around: Sequence[Value]
) -> Sequence[Value]:
    return ops.branch(condition, then_branch, else_branch, around)


@operator("Loop")
def _loop(
    count: Value | None = None,
    condition: Value | None = None,
    *carried: Value,
    body: Subgraph,
    around: Sequence[Value],
) -> Sequence[Value]:
    """As in ONNX Runtime, the body's condition counts even if the loop is given none."""

    def iteration(number: int, values: Sequence[Value]) -> Sequence[Value]:
        # Within the body, the condition is known to hold.
        flag, *results = body([ops.literal(number), constant(True), *values[1:]])
        return [ops.reshape(flag, ()), *results]

    first = ops.reshape(condition or constant(True), ())
    most = ops.size_in(count) if count else None
    return ops.loop(iteration, [first, *carried], around, most, has_condition=True)[1:]
