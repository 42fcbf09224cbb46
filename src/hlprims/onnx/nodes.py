"""An ONNX graph as plain Python, in order, with each node checked against what we can translate."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, checker

from hlprims.graph.ir import UnsupportedError
from hlprims.onnx import files
from hlprims.onnx.operators import OPERATORS

MAX_NODES = 100_000
MAX_NAMED = 5
"""The nodes that a refusal names for each operator."""


@dataclass(frozen=True)
class Stored:
    """A tensor in the model's `Store`."""

    place: int


@dataclass
class Node:
    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    @property
    def branches(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        """A branch reads the values around it too."""
        inner = (name for body in self.branches for name in body.reads)
        return [*filter(None, self.inputs), *inner]


@dataclass
class Body:
    constants: dict[str, Stored]
    nodes: list[Node]
    """Those that the outputs need, each after all that it reads."""
    outputs: list[str]

    @property
    def reads(self) -> set[str]:
        own = {*self.constants, *(name for node in self.nodes for name in node.outputs)}
        return {*self.outputs, *(name for node in self.nodes for name in node.reads)} - own

    def every_node(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.branches:
                yield from body.every_node()


class Reader:
    def __init__(self, opset: int, folder: Path | None) -> None:
        self.opset, self.folder, self.store = opset, folder, files.Store()

    def body(self, graph: onnx.GraphProto) -> Body:
        """Check all the nodes before reading any weights, so that a refusal is quick."""
        nodes = list(itertools.islice(_every_node(graph), MAX_NODES + 1))
        if len(nodes) > MAX_NODES:
            raise ValueError(f"the model has more than {MAX_NODES} nodes, which is the limit")
        _refuse_unknown(nodes)
        for node in nodes:
            self._check(node)
        return self._body(graph)

    def _body(self, graph: onnx.GraphProto) -> Body:
        if graph.sparse_initializer:
            raise UnsupportedError("the model has sparse initialisers")
        nodes, outputs = list(map(self._node, graph.node)), [each.name for each in graph.output]
        constants = {tensor.name: self._stored(tensor) for tensor in graph.initializer}
        return Body(constants, _needed(nodes, outputs), outputs)

    def _node(self, node: onnx.NodeProto) -> Node:
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        return Node(_name(node), node.op_type, list(node.input), list(node.output), attributes)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.GRAPH:
            return self._body(value)
        if attribute.type == AttributeProto.TENSOR:
            return self._stored(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _stored(self, tensor: onnx.TensorProto) -> Stored:
        array = files.array_of(tensor, self.folder)
        return Stored(
            self.store.add(array.astype(np.float32) if array.dtype == np.float16 else array)
        )

    def _check(self, node: onnx.NodeProto) -> None:
        # The checker would look for a tensor's external data, and for a branch's outer names.
        if node.op_type in ("Constant", "If") or not onnx.defs.has(node.op_type, self.opset):
            return
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        bare = onnx.NodeProto(
            op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute
        )
        try:
            if not onnx.defs.get_schema(node.op_type, self.opset).deprecated:
                checker.check_node(bare, context)
        except (checker.ValidationError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{node.op_type} {_name(node)!r} is malformed: {cause}") from None


def _name(node: onnx.NodeProto) -> str:
    return str(node.name or "".join(map(str, node.output[:1])))


def _every_node(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _every_node(attribute.g)


def _refuse_unknown(nodes: Sequence[onnx.NodeProto]) -> None:
    lacking = defaultdict[str, list[str]](list)
    for node in nodes:
        operator = f"{node.domain}." * (node.domain not in files.DOMAINS) + str(node.op_type)
        if operator in OPERATORS:
            for name in {a.name for a in node.attribute} - OPERATORS[operator].parameters.keys():
                lacking[f"{operator} with {name}"].append(_name(node))
        elif operator != "If":
            lacking[operator].append(_name(node))
    lines = [
        f"\n  {operator}: {', '.join(map(repr, names[:MAX_NAMED]))}"
        + f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
        for operator, names in lacking.items()
    ]
    if any("QLinear" in operator or "Integer" in operator for operator in lacking):
        lines.append("\nFor int8, use quantize_static with its default format, QuantFormat.QDQ")
    if lines:
        raise UnsupportedError(f"hlprims lacks these operators, at these nodes:{''.join(lines)}")


def _needed(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """Some converters do not write nodes in order. An output that nothing reads loses its name."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if makers.setdefault(name, number) != number:
                raise ValueError(f"two nodes compute {name!r}")
    sources = {
        i: [makers[name] for name in node.reads if name in makers] for i, node in enumerate(nodes)
    }
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"the node {nodes[error.args[1][0]].name!r} depends on itself") from None
    wanted, kept = set(outputs), []
    for node in (nodes[number] for number in reversed(order)):
        node.outputs = [name if name in wanted else "" for name in node.outputs]
        if any(node.outputs):
            kept.append(node)
            wanted.update(node.reads)
    return kept[::-1]
