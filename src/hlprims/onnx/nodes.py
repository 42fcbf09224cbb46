"""An ONNX graph as plain Python, in order, with each node checked against what we can translate."""

import graphlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, checker

from hlprims.graph.ir import UnsupportedError
from hlprims.graph.tracing import UserOperator
from hlprims.onnx import files
from hlprims.onnx.functions import Inliner
from hlprims.onnx.operators import OPERATORS, operator_of
from hlprims.onnx.registered import REGISTERED, qualified

MAX_NODES = 100_000
MAX_NAMED = 5
"""The nodes that a refusal names for each operator."""
LOOPS = ("Loop", "Scan", "SequenceMap")
HINTS = {"consumed_inputs", "output_sequence"}
"""Attributes of the first opsets that change no result."""
DECLINED = {
    r"String|Regex|TfIdf|Constant with value_string": "It computes on numbers, and not on strings",
    r"ai\.onnx\.(preview\.)?training": "It runs models for inference, and not for training",
    r"ai\.onnx\.ml": "It runs networks, and not the classical models of ai.onnx.ml",
    r"ImageDecoder": "Decode the image first, and give the model its pixels",
}
"""What a refusal says of the operators that are left out on purpose."""


@dataclass(frozen=True)
class Stored:
    """A tensor in the model's `Store`."""

    place: int
    is_half: bool


@dataclass
class Node:
    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int
    is_half: bool = False
    """Whether the file has its result in float16."""
    registered: UserOperator | None = None
    """As it was when the model was read."""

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
    inputs: Sequence[str] = ()
    """Those of a loop's body."""

    @property
    def reads(self) -> set[str]:
        own = {
            *self.inputs,
            *self.constants,
            *(name for node in self.nodes for name in node.outputs),
        }
        return {*self.outputs, *(name for node in self.nodes for name in node.reads)} - own

    def every_node(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.branches:
                yield from body.every_node()


class Reader:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.graph, self.path, self.store = model.graph, path, files.Store()
        inliner = Inliner(model, MAX_NODES)
        self.nodes, self.opsets = list(inliner.inlined(model.graph.node)), inliner.opsets

    def body(self) -> Body:
        """Check all the nodes before reading any weights, so that a refusal is quick."""
        _refuse_unknown(_every_node(self.nodes), self.opsets)
        for node in _every_node(self.nodes):
            if node.domain in self.opsets:
                _check(node, self.opsets[node.domain])
        return self._body(self.graph, self.nodes)

    def _body(self, graph: onnx.GraphProto, given: Iterable[onnx.NodeProto]) -> Body:
        nodes, outputs = list(map(self._node, given)), [each.name for each in graph.output]
        constants = {tensor.name: self._stored(tensor) for tensor in graph.initializer}
        constants |= {each.values.name: self._stored(each) for each in graph.sparse_initializer}
        return Body(constants, _needed(nodes, outputs), outputs)

    def _node(self, node: onnx.NodeProto) -> Node:
        attributes = {a.name: self._attribute(a) for a in node.attribute if a.name not in HINTS}
        # Outputs with no name are left out, except where they are counted.
        outputs = list(node.output)
        while outputs and not outputs[-1] and node.op_type not in ("Split", *LOOPS):
            outputs.pop()
        operator, opset = qualified(node.op_type, node.domain), self.opsets.get(node.domain, 0)
        ends, own = (list(node.input), outputs), REGISTERED.get(operator)
        return Node(_name(node), operator, *ends, attributes, opset, registered=own)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.GRAPH:
            return replace(
                self._body(value, value.node), inputs=[each.name for each in value.input]
            )
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return self._stored(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _stored(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Stored:
        array = files.array_of(tensor, self.path)
        is_half = array.dtype == np.float16
        return Stored(self.store.add(array.astype(np.float32) if is_half else array), is_half)


def _check(node: onnx.NodeProto, opset: int) -> None:
    # The checker would look for a tensor's external data, and for a branch's outer names.
    if node.op_type in ("Constant", "If", *LOOPS) or not onnx.defs.has(node.op_type, opset):
        return
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    bare = onnx.NodeProto(
        op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute
    )
    try:
        if not onnx.defs.get_schema(node.op_type, opset).deprecated:
            checker.check_node(bare, context)
    except (checker.ValidationError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{node.op_type} {_name(node)!r} is malformed: {cause}") from None


def _name(node: onnx.NodeProto) -> str:
    return str(node.name or "".join(map(str, node.output[:1])))


def _every_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _every_node(attribute.g.node)


def _refuse_unknown(nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> None:
    lacking = defaultdict[str, list[str]](list)
    for node in nodes:
        if (operator := qualified(node.op_type, node.domain)) in REGISTERED:
            continue
        if operator in OPERATORS:
            taken = {*operator_of(operator, opsets.get(node.domain, 0)).parameters, *HINTS}
            for name in {a.name for a in node.attribute} - taken:
                lacking[f"{operator} with {name}"].append(_name(node))
        else:
            lacking[operator].append(_name(node))
    lines = [
        f"\n  {operator}: {', '.join(map(repr, names[:MAX_NAMED]))}"
        + f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
        for operator, names in lacking.items()
    ]
    if any(layout in operator.lower() for operator in lacking for layout in ("nchwc", "nhwc")):
        lines.append(
            "\nONNX Runtime has laid this file out for one processor. Give the original, or "
            "optimise it at ORT_ENABLE_EXTENDED"
        )
    lines += [
        f"\n{why}" for names, why in DECLINED.items() if any(map(re.compile(names).match, lacking))
    ]
    if lines:
        lines.append("\nhlprims.onnx.register makes a primitive of your own stand for an operator")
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
