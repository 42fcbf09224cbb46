"""Reading the nodes of a graph of ATen operations."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten


def name_of(node: Node) -> str:
    """Return an ATen operation's name without its overload, and "" for any other node."""
    return node.target._opname if getattr(node.target, "namespace", "") == "aten" else ""


def module_of(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return "".join(paths[-1:]).removeprefix("model").removeprefix(".")


def arguments(node: Node) -> dict[str, Any]:
    """Return all of an ATen operation's arguments by name. The first is always "input"."""
    formals = node.target._schema.arguments
    names = ["input", *(formal.name for formal in formals[1:])]
    defaults = {name: formal.default_value for name, formal in zip(names, formals, strict=True)}
    return {**defaults, **dict(zip(names, node.args, strict=False)), **node.kwargs}


def is_pointwise(operation: Any) -> bool:
    return torch.Tag.pointwise in operation.tags or operation._opname in ("hardswish", "prelu")


def traced_order(node: Any) -> tuple[int, ...] | None:
    """Return the layout that a value had in the model, if it is a strided tensor."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    # An axis of length 1 shares its stride with the axis outside it.
    keys = [(-example(value.stride(a)), example(value.shape[a]) == 1) for a in range(value.ndim)]
    return tuple(sorted(range(value.ndim), key=keys.__getitem__))


def is_fixed(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def example(size: Any) -> int:
    """Return what a size was while capturing. `int(size)` would pin it there for good."""
    return size if isinstance(size, int) else int(size.node.hint or 1)
