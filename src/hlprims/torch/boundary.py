"""What code that is left to PyTorch may see of our layouts.

Kernels leave their results channels-last. An operation gets the strides and the aliases that eager
PyTorch would have given it, unless it is listed here as one that cannot tell the difference.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hlprims.graph.layouts import Order
from hlprims.torch import aliases
from hlprims.torch.capture import Capture
from hlprims.torch.nodes import aten, is_pointwise, name_of, traced_order

_INDIFFERENT = frozenset(
    {
        *("alias", "chunk", "detach", "expand", "expand_as", "narrow", "permute", "select"),
        *("slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze"),
        *("contiguous", "flatten", "reshape", "reshape_as", "to", "type_as", "unflatten"),
        *("cat", "flip", "pad", "pixel_shuffle", "pixel_unshuffle", "repeat", "roll", "stack"),
        *("upsample_bilinear2d", "max_pool2d"),
        *("addmm", "bmm", "linear", "matmul", "mm", "scaled_dot_product_attention"),
        *("amax", "amin", "layer_norm", "log_softmax", "mean", "softmax", "sum"),
        *("sym_numel", "sym_size"),
    }
)
"""With the pointwise operations, those whose values and accuracy do not depend on the layout."""

_RESHAPES = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


class Boundary:
    """Settles which values keep our layouts. Kernels compute `within`, and PyTorch `theirs`."""

    def __init__(self, capture: Capture, within: Collection[Node], theirs: Iterable[Any]) -> None:
        theirs = set(theirs)
        self._exact = exact = set(capture.volatile)
        for node in reversed(capture.nodes):
            if node not in theirs:
                continue
            if not _is_indifferent(node):
                exact.update(node.all_input_nodes)
            if node in exact:
                exact.update(aliases.bases(node))

        self._ours: set[Node] = set()
        self._restored: set[Node] = set()
        """The values that must be put back into the model's layout as soon as they are made."""
        for node in capture.nodes:
            inherits = not self._ours.isdisjoint(node.all_input_nodes)
            if node in within or inherits or node.meta.get("is_out_of_place"):
                # A view of an exact value is right as it is, and only a tensor can be restored.
                is_whole = isinstance(node.meta.get("val"), Tensor)
                if node in exact and is_whole:
                    self._restored.add(node)
                elif isinstance(node.meta.get("val"), Tensor | list | tuple):
                    self._ours.add(node)

    def order(self, node: Node) -> Order | None:
        """Return the layout that a value must be given, if it matters."""
        return traced_order(node) if node in self._restored else None

    def likely_order(self, node: Node, orders: Mapping[Node, Order]) -> dict[Node, Order]:
        """Guess if one of PyTorch's results keeps its argument's layout. A miss costs a copy."""
        source = next((each for each in node.all_input_nodes if each in orders), None)
        is_alike = source and traced_order(source) == traced_order(node)
        is_free = node not in self._restored and name_of(node) != "contiguous"
        return {node: orders[source]} if is_alike and is_free else {}

    def function(self, node: Node) -> Callable[..., Any]:
        """A layout of ours may rule out a view. Nothing overwrites it then, so a copy will do."""
        target: Callable[..., Any] = node.target
        return target if node in self._exact else _RESHAPES.get(target, target)


def _is_indifferent(node: Node) -> bool:
    if node.target is operator.getitem or node.target in _RESHAPES:
        return True
    # Random numbers are drawn in the order of memory.
    if not name_of(node) or torch.Tag.nondeterministic_seeded in node.target.tags:
        return name_of(node) == "scaled_dot_product_attention"
    is_frozen_norm = name_of(node) == "batch_norm" and not node.args[5]
    return name_of(node) in _INDIFFERENT or is_pointwise(node.target) or is_frozen_norm
