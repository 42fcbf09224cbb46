"""The operators that users have added."""

from collections.abc import Callable
from typing import Any, TypeVar

from hlprims.graph.tracing import UserOperator
from hlprims.onnx import files

Function = TypeVar("Function", bound=Callable[..., Any])
REGISTERED: dict[str, UserOperator] = {}


def register(op_type: str, domain: str = "") -> Callable[[Function], Function]:
    """Return a decorator that makes a function stand for an operator in models compiled later.

    The function gets a node's inputs in order, and its attributes by name. It calls primitives on
    them, and returns the outputs. Constants are NumPy arrays, and an input that is left out is
    None. Where it returns `NotImplemented`, hlprims' own operator of that name serves.
    """
    if not (isinstance(op_type, str) and op_type and isinstance(domain, str)):
        raise TypeError(
            f'expected a call such as @register("GridSample", domain=""), not {op_type!r} '
            f"and {domain!r}"
        )
    if (name := qualified(op_type, domain)) in ("If", "Loop"):
        raise ValueError(f"{name} runs graphs, which a primitive cannot")

    def decorate(function: Function) -> Function:
        REGISTERED[name] = UserOperator(function)
        return function

    return decorate


def qualified(op_type: str, domain: str) -> str:
    # The inliner marks ONNX's own domain with a function's opset.
    is_standard = str(domain).partition("@")[0] in files.DOMAINS
    return str(op_type) if is_standard else f"{domain}.{op_type}"
