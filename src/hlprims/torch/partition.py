"""Divides a capture into segments that run on hlprims, and the operations left to PyTorch.

A view belongs to neither side. Each that reads it makes it afresh, so PyTorch sees true aliases.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from hlprims.graph.ir import UnsupportedError
from hlprims.problems import dims, guards
from hlprims.torch import aliases
from hlprims.torch.aten import LAYERS
from hlprims.torch.nodes import arguments, name_of
from hlprims.torch.registered import REGISTERED
from hlprims.torch.translation import Sizes, Translation


@dataclass(eq=False)
class Segment:
    nodes: list[Node] = field(default_factory=list)
    """Those that it computes, apart from views."""
    results: list[Node] = field(default_factory=list)


class Partition:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._nodes = sizes, sizes.capture.nodes
        self._typical = sizes.at(list(map(dims.typical, sizes.free)))
        self.reasons: dict[Node, str] = {}
        """Why each operation that we cannot translate is left to PyTorch."""
        self.views: set[Node] = set()
        self.mapped: set[Node] = set()
        for node in self._nodes:
            if node.op == "call_function" and node not in sizes.known:
                self._classify(node)
        while True:
            self.parts: list[Any] = list(self._parts())
            """Segments and nodes, in the order in which they run."""
            segments = [part for part in self.parts if isinstance(part, Segment)]
            light = [n for s in segments if not any(map(_is_layer, s.nodes)) for n in s.nodes]
            if not light:
                break
            self.mapped.difference_update(light)
        self._find_results(segments)

    def _classify(self, node: Node) -> None:
        is_view = bool(aliases.bases(node))
        if node.target is operator.getitem:
            for kind in (self.views, self.mapped):
                kind.update([node] * (node.args[0] in kind and bool(node.users)))
            if node.args[0] in self.reasons:  # A report has rows only for tensors.
                self.reasons[node] = self.reasons[node.args[0]]
        elif has_effects(node) or (is_view and node in self._sizes.capture.volatile):
            self.reasons[node] = "it is random, or its memory is overwritten"
        else:
            before = guards.current().saved()
            if not _refusal(self._sizes, node):
                (self.views if is_view else self.mapped).add(node)
                return
            vars(guards.current()).update(before)  # PyTorch takes it at any size.
            if not (reason := _refusal(self._typical, node)):
                raise UnsupportedError(f"{node} has a kernel only where its sizes are numbers")
            self.reasons[node] = reason

    def _parts(self) -> Iterator[Node | Segment]:
        """A segment grows until PyTorch needs one of its results, or may change what it reads."""
        theirs: set[Node] = set()
        for node in reversed(self._nodes):
            is_needed = (
                node.op == "output" or has_effects(node) or not theirs.isdisjoint(node.users)
            )
            is_shared = node in self.views or node in self._sizes.known
            if node not in self.mapped and (is_needed or (not is_shared and node.users)):
                theirs.add(node)
        segment, pending = Segment(), set[Node]()
        for node in self._nodes:
            if node in self.mapped:
                segment.nodes.append(node)
                pending.add(node)
            elif node in theirs and node.op not in ("placeholder", "get_attr"):
                if pending and (has_effects(node) or not pending.isdisjoint(node.all_input_nodes)):
                    yield segment
                    segment, pending = Segment(), set()
                yield node

    def _find_results(self, segments: list[Segment]) -> None:
        owners = {node: segment for segment in segments for node in segment.nodes}
        theirs = set(self.parts)

        def is_read_outside(node: Node, segment: Segment) -> bool:
            return any(
                user in theirs
                or owners.get(user, segment) is not segment
                or (user in self.views and is_read_outside(user, segment))
                for user in node.users
            )

        for segment in segments:
            segment.results = [node for node in segment.nodes if is_read_outside(node, segment)]


def _is_layer(node: Node) -> bool:
    return name_of(node) in LAYERS or node.target in REGISTERED


def _refusal(sizes: Sizes, node: Node) -> str:
    try:
        Translation(sizes).add(node)
    except (ArithmeticError, LookupError, TypeError, ValueError) as reason:
        return str(reason) or repr(reason)
    return ""


def has_effects(node: Node) -> bool:
    if name_of(node) == "scaled_dot_product_attention":
        return bool(arguments(node)["dropout_p"])
    return node.op == "call_function" and bool(node.is_impure() or aliases.overwritten(node))
