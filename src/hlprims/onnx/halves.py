"""What a file has in float16 is held in float32, between its inputs and its outputs."""

import onnx

from hlprims.graph import ops
from hlprims.graph.ir import Value
from hlprims.onnx.nodes import Body, Node, Stored


def held(x: Value) -> Value:
    return ops.cast(x, "float32") if x.dtype == "float16" else x


def stored(x: Value) -> Value:
    return ops.cast(x, "float16") if x.dtype == "float32" else x


def mark(body: Body, halves: set[str]) -> None:
    """Set each node's `is_half`, and add the names of such values to `halves`."""
    halves.update(name for name, stored in body.constants.items() if stored.is_half)
    for node in body.nodes:
        for branch in node.branches:
            given = zip(branch.inputs, node.inputs, strict=False)
            mark(branch, inner := halves | {own for own, outer in given if outer in halves})
            # A loop's body gives its condition first.
            pairs = zip(node.outputs, branch.outputs[node.operator == "Loop" :], strict=False)
            halves.update(outer for outer, name in pairs if outer and name in inner)
        if not node.branches:
            found = _half_outputs(node, halves)
            halves.update(filter(None, (node.outputs[place] for place in found)))
            node.is_half = 0 in found


def _half_outputs(node: Node, halves: set[str]) -> list[int]:
    stated = next(filter(None, map(node.attributes.get, ("to", "output_dtype", "dtype"))), None)
    if stated:
        return [0] * (stated in (onnx.TensorProto.FLOAT16, "FLOAT16"))
    value = node.attributes.get("value", node.attributes.get("sparse_value"))
    if isinstance(value, Stored):
        return [0] * value.is_half
    if node.operator == "DequantizeLinear":
        return [0] * bool(halves.intersection(node.inputs))
    if halves.isdisjoint(node.inputs) or not onnx.defs.has(node.operator, node.opset):
        return []
    # The schema gives one name to the types that must be alike. Its last output may repeat.
    schema = onnx.defs.get_schema(node.operator, node.opset)
    pairs = zip(schema.inputs, node.inputs, strict=False)
    types = {formal.type_str for formal, name in pairs if name in halves}
    results = [schema.outputs[min(i, len(schema.outputs) - 1)] for i in range(len(node.outputs))]
    return [place for place, formal in enumerate(results) if formal.type_str in types]
