"""Puts the bodies of a model's own functions in place of their calls.

`onnx.inliner` drops a function's default attributes, and cannot keep a function's own opset.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from hlprims.onnx import files
from hlprims.onnx.registered import REGISTERED, qualified

MAX_DEPTH = 64


class Inliner:
    def __init__(self, model: onnx.ModelProto, max_nodes: int) -> None:
        own = (f for f in model.functions if qualified(f.name, f.domain) not in REGISTERED)
        self.functions = {(f.domain, f.name, f.overload): f for f in own}
        self.opset, self.max_nodes = files.opset_of(model), max_nodes
        self.opsets = dict.fromkeys(files.DOMAINS, self.opset)
        """By domain. The nodes of a function with another opset get a domain of their own."""
        self.calls, self.nodes = itertools.count(1), itertools.count(1)

    def inlined(self, nodes: Sequence[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
        for given in nodes:
            if next(self.nodes) > self.max_nodes:
                raise ValueError(
                    f"the model has more than {self.max_nodes} nodes, which is the limit"
                )
            if function := self.functions.get((given.domain, given.op_type, given.overload)):
                if depth > MAX_DEPTH:
                    raise ValueError(
                        f"the function {function.name!r} calls itself, or is over {MAX_DEPTH} deep"
                    )
                yield from self.inlined(self._body(function, given), depth + 1)
                continue
            node = _copied(given) if _branches(given) else given
            for graph in _branches(node):
                inner = list(self.inlined(graph.node, depth + 1))
                graph.ClearField("node")
                graph.node.extend(inner)
            yield node

    def _body(self, function: FunctionProto, call: NodeProto) -> list[NodeProto]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ValueError(f"a call of {function.name!r} has too many inputs or outputs")
        opset, prefix = files.opset_of(function, self.opset), f"{function.name}#{next(self.calls)}/"
        domain = f"ai.onnx@{opset}"
        self.opsets[domain] = opset
        arguments = {
            "": "",
            **dict(itertools.zip_longest(function.input, call.input, fillvalue="")),
        }
        attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}

        def renamed(name: str) -> str:
            return str(arguments.get(name, prefix + name))

        def bind(node: NodeProto) -> NodeProto:
            node.name = node.name and prefix + node.name
            node.domain = domain if node.domain in files.DOMAINS else node.domain
            node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
            for graph in _branches(node):
                for each in (*graph.input, *graph.initializer, *graph.output):
                    each.name = renamed(each.name)
                for inner in graph.node:
                    bind(inner)
            _substitute(node, attributes)
            return node

        results = [
            helper.make_node("Identity", [renamed(inner)], [outer])
            for inner, outer in zip(function.output, call.output, strict=False)
            if outer
        ]
        return [*(bind(_copied(node)) for node in function.node), *results]


def _substitute(node: NodeProto, attributes: Mapping[str, AttributeProto]) -> None:
    """A reference to an attribute that has no value leaves the operator's own default."""
    for reference in [each for each in node.attribute if each.ref_attr_name]:
        name = reference.name
        if reference.ref_attr_name in attributes:
            reference.CopyFrom(attributes[reference.ref_attr_name])
            reference.name = name
        else:
            node.attribute.remove(reference)


def _branches(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _copied(node: NodeProto) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    return copy
