"""Takes a float32 model's products in bfloat16, int16 or int8."""

from dataclasses import replace

from hlprims.graph import ops
from hlprims.graph.ir import Alias, Graph, Link, Node, Op, Origin, Value, name_nodes
from hlprims.graph.jumps import before_jumps, is_jump
from hlprims.graph.kinds import kernels
from hlprims.graph.kinds.control import Builtin, Effect, Result
from hlprims.graph.kinds.kernels import (
    Attention,
    Broadcast,
    Elementwise,
    Softmax,
    Take,
    function_of,
)
from hlprims.graph.kinds.memory import Concat
from hlprims.graph.kinds.traced import Traced
from hlprims.problems.types import FLOATS

PRODUCTS: dict[type[Op], int] = {
    kernels.Conv: 2,
    kernels.ConvTranspose: 2,
    kernels.Gemm: 2,
    Attention: 3,
}
"""With their factors. A bias or a mask after those stays as it is."""
LEAST = -(2 - 2**-7) * 2.0**127


def _coordinates(graph: Graph) -> set[Value]:
    """Return what leads to an angle, a box, a point or an integer. Eight bits will not do."""
    found: set[Value] = set()
    for value, node in reversed(list(graph.nodes())):
        passes_on = isinstance(op := node.op, Alias | Concat | Elementwise | Broadcast | Take)
        if (value in found and passes_on) or _magnifies_errors(value, node):
            found.update(node.reads)
        elif isinstance(op, kernels.Roi):
            found.add(node.inputs[1])
        elif isinstance(op, Builtin) and op.name == "suppress":
            found.add(node.inputs[0])
        elif isinstance(op, Traced) and "grid" in op.names:
            found.add(node.inputs[op.names.index("grid")])
    return found


def _magnifies_errors(value: Value, node: Node) -> bool:
    if (name := function_of(value)) == "cast":
        return node.inputs[0].dtype == "float32" and value.dtype in ("int32", "int64")
    return name in ("sin", "cos", "tan")


def _logits(graph: Graph) -> set[Value]:
    """Return what a softmax reads, and the masks of attention with what they are made from."""
    nodes = [node for _, node in graph.nodes()]
    masks = [mask for node in nodes if isinstance(node.op, Attention) for mask in node.inputs[3:]]
    sources = (mask.node.inputs[0] for mask in masks if mask.node)
    return {*masks, *sources, *(node.inputs[0] for node in nodes if isinstance(node.op, Softmax))}


def unrounded(graph: Graph) -> set[Value]:
    """Return the values whose factors no integer type may round."""
    return before_jumps(graph) | _coordinates(graph)


def round_products(graph: Graph, dtype: str) -> None:
    """Products with float32 weights take integers. Every value stays float32.

    One scale for a pixel's channels leaves bytes too coarse, so convolutions take int16.
    """
    exact = unrounded(graph)
    for value, node in graph.nodes():
        if not isinstance(op := node.op, kernels.Convolution | kernels.Gemm):
            continue
        data, weights = node.inputs[:2]
        is_float = data.dtype == weights.dtype == "float32" and weights.data is not None
        if is_float and value not in exact and not is_jump(node):
            node.op = replace(op, precision=dtype if isinstance(op, kernels.Gemm) else "int16")


def narrow(graph: Graph) -> None:
    """Products take bfloat16, and what follows them keeps it. Inputs and outputs stay float32."""
    casts: dict[tuple[Value, str], Value] = {}
    wanted = [value.dtype for value in graph.outputs]

    def cast(value: Value, dtype: str, reader: Node) -> Value:
        if value.dtype not in FLOATS or value.dtype == dtype:
            return value
        if (value, dtype) not in casts:
            casts[value, dtype] = ops.cast(value, dtype)
            name_nodes(
                [casts[value, dtype]], *(Origin(o.layer, "cast") for o in reader.origins[:1])
            )
        return casts[value, dtype]

    logits, coordinates = _logits(graph), _coordinates(graph)
    stated = {value: value.dtype for value in graph.values()}
    for value, node in graph.nodes():
        is_narrow = any(read.dtype == "bfloat16" for read in node.reads)
        # A branch, a loop or a builtin reads and writes the types that it was made for.
        if isinstance(node.op, Effect | Result):
            node.inputs = [cast(v, stated.get(v, v.dtype), node) for v in node.inputs]
        elif (
            value in coordinates
            or not all(link.is_post_op for link in node.chain)
            or isinstance(node.op, kernels.LowBitGemm | kernels.Recurrence)
            or value.scale
            or any(read.scale for read in node.reads)
        ):
            # Coordinates, comparisons and quantised steps see the numbers that the model wrote.
            is_cast = [link.name for link in node.chain[-1:]] == ["cast"]
            node.inputs = [v if is_cast else cast(v, "float32", node) for v in node.inputs]
            node.chain = [
                k._replace(operand=k.operand and cast(k.operand, "float32", node))
                for k in node.chain
            ]
            value.dtype = "float32" if value.dtype in FLOATS and not is_cast else value.dtype
        elif value.dtype in FLOATS and (is_narrow or type(node.op) in PRODUCTS):
            count = (
                len(node.inputs) if isinstance(node.op, Concat) else PRODUCTS.get(type(node.op), 1)
            )
            dtype = node.inputs[0].dtype if isinstance(node.op, kernels.Roi) else "bfloat16"
            node.inputs[:count] = [cast(v, dtype, node) for v in node.inputs[:count]]
            value.dtype = dtype
            if node.chain and value in logits:
                # A mask of the least float32 would round to -inf, and a row of those is NaN.
                node.chain = [*node.chain, Link("maximum", (LEAST,))]
    pairs = zip(graph.outputs, wanted, strict=True)
    graph.outputs = [
        cast(value, dtype, value.node) if value.node else value for value, dtype in pairs
    ]
