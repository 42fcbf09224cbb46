"""Which values of a graph share memory, and which of them are overwritten.

The answers come from the tensors that PyTorch traced with, since an operation's schema says only
that its result may be a view, and not always that.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree

from hlprims.torch.nodes import arguments, aten, is_pointwise, name_of


def bases(node: Node) -> list[Node]:
    """Return the arguments whose memory the node's result shares in eager PyTorch."""
    if node.meta.get("is_out_of_place"):
        return []
    own = _storages(node.meta.get("val"))
    return [other for other in node.all_input_nodes if own & _storages(other.meta.get("val"))]


def overwritten(node: Node) -> list[Node]:
    """Return the arguments that an operation writes to."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        bodies = (_attribute(n) for n in node.all_input_nodes if n.op == "get_attr")
        inner = (n for body in bodies if hasattr(body, "graph") for n in body.graph.nodes)
        return node.all_input_nodes if any(map(overwritten, inner)) else []
    if not getattr(getattr(node.target, "_schema", None), "arguments", None):
        return []
    given = arguments(node)
    pairs = zip(node.target._schema.arguments, given.values(), strict=False)
    written = [value for formal, value in pairs if formal.is_write]
    if given.get("training") or given.get("use_input_stats"):
        # A norm's schema does not admit that it updates its statistics.
        written += [given.get("running_mean"), given.get("running_var")]
    return [value for value in pytree.tree_leaves(written) if isinstance(value, Node)]


def volatile(nodes: Sequence[Node]) -> set[Node]:
    """Return the values whose memory is overwritten at some point, through any view of it."""
    owners: dict[Node, set[Any]] = {}
    for node in nodes:
        if node.op == "placeholder":
            owners[node] = {"the caller"}  # At any call, the inputs may overlap.
        elif node.op == "get_attr":
            owners[node] = _storages(_attribute(node))
        else:
            owners[node] = {owner for base in bases(node) for owner in owners[base]} or {node}
    written = {owner for node in nodes for value in overwritten(node) for owner in owners[value]}
    return {node for node in nodes if owners[node] & written}


def make_out_of_place(node: Node) -> None:
    """Give an operation such as `relu_` a result of its own, if nothing could tell."""
    name = name_of(node)
    twin = name.endswith("_") and getattr(
        getattr(aten, name[:-1], None), node.target._overloadname, None
    )
    if not (twin and is_pointwise(twin)):
        return
    value = node.args[0]
    is_private = value.op == "call_function" and not bases(value)
    is_last_use = all(user is node or (user < node and not bases(user)) for user in value.users)
    types = {getattr(other.meta.get("val"), "dtype", None) for other in node.all_input_nodes}
    if not (is_private and is_last_use and len(types) == 1):
        return
    # In place, a comparison keeps the type of its input.
    args, kwargs = map_arg((node.args, node.kwargs), lambda other: other.meta["val"])
    if twin(*args, **kwargs).dtype in types:
        node.target, node.meta["is_out_of_place"] = twin, True


def _attribute(node: Node) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


def _storages(value: Any) -> set[int]:
    leaves = pytree.tree_leaves(value)
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return {tensor.untyped_storage()._cdata for tensor in tensors}
