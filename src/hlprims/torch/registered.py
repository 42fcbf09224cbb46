"""The operators that users have given a primitive."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.fx import Node

from hlprims.graph.ir import Value
from hlprims.graph.tracing import UserOperator

Function = TypeVar("Function", bound=Callable[..., Any])
REGISTERED: dict[Any, UserOperator] = {}
"""By overload."""


def register(operator: Any) -> Callable[[Function], Function]:
    """Return a decorator that makes a function stand for an operator in models captured later.

    The operator is such as `torch.ops.aten.pixel_shuffle`, one of its overloads, its name as in
    "aten::pixel_shuffle", or a `torch.library.custom_op`. The function gets all the arguments of
    its schema, calls primitives on them, and returns the results. Weights are NumPy arrays. Where
    it returns `NotImplemented`, the operator runs as if it were not registered.
    """
    overloads = _overloads(operator)

    def decorate(function: Function) -> Function:
        own = UserOperator(function)
        if not (taken := [each for each in overloads if _takes(function, each._schema)]):
            raise TypeError(f"the function must take the arguments of {overloads[0]._schema}")
        REGISTERED.update(dict.fromkeys(taken, own))
        return function

    return decorate


def translated(node: Node, given: Mapping[str, Any]) -> list[Value] | None:
    """`given` has all the arguments, in the schema's order."""
    pairs = list(zip(node.target._schema.arguments, given.values(), strict=False))
    args = [value for formal, value in pairs if not formal.kwarg_only]
    return REGISTERED[node.target](args, {f.name: value for f, value in pairs if f.kwarg_only})


def _overloads(operator: Any) -> list[Any]:
    found = getattr(operator, "_opoverload", operator)
    if isinstance(operator, str):
        namespace, _, name = operator.rpartition("::")
        found = getattr(torch.ops, namespace or "aten")
        for part in name.split("."):
            if (found := getattr(found, part, None)) is None:
                raise ValueError(f"PyTorch has no operator {operator!r}")
    if isinstance(found, torch._ops.OpOverloadPacket):
        overloads = [getattr(found, name) for name in found.overloads()]
    elif isinstance(found, torch._ops.OpOverload):
        overloads = [found]
    else:
        raise TypeError(
            f"expected an operator such as torch.ops.aten.pixel_shuffle, not {operator!r}"
        )
    if not (pure := [each for each in overloads if not each._schema.is_mutable]):
        raise ValueError(f"{found} overwrites an argument, which a primitive in a model cannot")
    return pure


def _takes(function: Callable[..., Any], schema: Any) -> bool:
    named = {formal.name: None for formal in schema.arguments if formal.kwarg_only}
    try:
        inspect.signature(function).bind(*[None] * (len(schema.arguments) - len(named)), **named)
    except TypeError:
        return False
    return True
