"""How an operator is declared.

A function takes a node's inputs in order, and its attributes by name. So one parameter serves where
a later opset turned an attribute into an input. One that is annotated `Known` gets an array, in
which integers that depend on data are expressions of symbols. One that is `Fixed` needs plain
numbers, so the model is planned for each value of the inputs that it follows from. A function may
also ask for the `opset`, for the names of the `outputs`, in which one that nothing reads is "", and
whether its result `is_half`: float16 in the file.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray

from hlprims.graph.ir import UnsupportedError, Value
from hlprims.graph.ops.nodes import elements_of
from hlprims.graph.ops.sequences import Tensors
from hlprims.graph.ops.settings import sizes_in
from hlprims.onnx.operators.containers import Thing
from hlprims.problems.dims import Dim

Known = Annotated[Any, "an array, whose integers may be expressions of sizes, or None"]
Fixed = Annotated[Any, "an array of numbers, or None"]
MAX_BOUND = 256
"""The elements of one input that may become symbols."""
Function = TypeVar("Function", bound=Callable[..., Any])


class Operator:
    def __init__(self, function: Callable[..., Value | Sequence[Value]]) -> None:
        self.function, self.signature = function, inspect.signature(function)
        self.parameters = self.signature.parameters

    def annotated(self, inputs: Sequence[str], annotation: Any) -> list[str]:
        pairs = zip(inputs, self.parameters.values(), strict=False)
        return [name for name, parameter in pairs if parameter.annotation is annotation]

    def __call__(
        self, inputs: Sequence[Thing | None], attributes: Mapping[str, Any], **context: Any
    ) -> Sequence[Value]:
        asked = {name: value for name, value in context.items() if name in self.parameters}
        bound = self.signature.bind(*inputs, **{**asked, **attributes})
        for name, value in bound.arguments.items():
            parameter = self.parameters[name]
            is_needed = (
                parameter.annotation in (Value, Known, Fixed, Tensors, Thing)
                and parameter.default is parameter.empty
            )
            given = value if isinstance(value, tuple) else [value]
            if is_needed and any(each is None for each in given):
                raise ValueError(f"its input {name} is missing")
            _check_kinds(name, parameter.annotation, given)
            if read := {Known: known, Fixed: fixed}.get(parameter.annotation):
                bound.arguments[name] = parameter.default if value is None else read(value, name)
        result = self.function(*bound.args, **bound.kwargs)
        return [result] if isinstance(result, Thing) else result


def _check_kinds(name: str, annotation: Any, given: Sequence[Any]) -> None:
    """Only a parameter that says so takes a sequence or an optional."""
    wanted, kind = (Tensors, "sequence") if annotation is Tensors else (Value, "tensor")
    wrong = (each for each in given if isinstance(each, Thing) and not isinstance(each, wanted))
    if annotation not in (Thing, Thing | None) and any(wrong):
        raise ValueError(f"its input {name} must be a {kind}")


OPERATORS: dict[str, Operator] = {}
_EARLY: dict[str, tuple[int, Operator]] = {}


def operator(name: str, before: int = 0) -> Callable[[Function], Function]:
    """With `before`, declare the form that an operator had until that opset."""

    def register(function: Function) -> Function:
        if before:
            _EARLY[name] = before, Operator(function)
        else:
            OPERATORS[name] = Operator(function)
        return function

    return register


def with_attributes_of(name: str) -> Callable[[Function], Function]:
    """Declare that a function's `**attributes` are those of another operator."""

    def declare(function: Function) -> Function:
        own = dict(inspect.signature(function).parameters)
        del own["attributes"]
        others = OPERATORS[name].parameters.values()
        more = [p for p in others if p.kind is p.KEYWORD_ONLY and p.name not in (*own, "opset")]
        function.__signature__ = inspect.Signature([*own.values(), *more])  # type: ignore[attr-defined]
        return function

    return declare


def operator_of(name: str, opset: int) -> Operator:
    before, early = _EARLY.get(name, (0, OPERATORS[name]))
    return early if opset < before else OPERATORS[name]


def standard(name: str, *inputs: Value | None, **attributes: Any) -> Sequence[Value]:
    """Apply the newest form of one of ONNX's own operators. `outputs=` asks for more than one."""
    outputs = attributes.pop("outputs", ["y"])
    context = {"opset": onnx.defs.onnx_opset_version(), "outputs": outputs, "is_half": False}
    return OPERATORS[name](inputs, attributes, **context)


def known(value: Any, name: str = "input") -> NDArray[Any]:
    is_integral = isinstance(value, Value) and "int" in value.dtype
    if is_integral and elements_of(value) is None and value.size <= MAX_BOUND:
        return sizes_in(value)
    return fixed(value, name)


def fixed(value: Any, name: str = "input") -> NDArray[Any]:
    if not isinstance(value, Value):
        return np.asarray(value)
    if (elements := elements_of(value)) is None:
        raise UnsupportedError(f"its {name} depends on the values of activations")
    return elements


def ints(array: Any) -> list[int]:
    return [] if array is None else [n if isinstance(n, Dim) else int(n) for n in np.ravel(array)]
