"""How the translation of an ATen operation is declared."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.problems.dims import Dim


class Call(NamedTuple):
    """An operation's arguments by name, and what PyTorch says of its result."""

    name: str
    given: Mapping[str, Any]
    shapes: Sequence[tuple[int, ...]]
    """One for each of its results."""
    dtype: str

    @property
    def x(self) -> Value:
        return self.tensor("input")

    def tensor(self, name: str) -> Value:
        """Return an argument in the result's type, as promotion or autocast would leave it."""
        given = self.given[name]
        if isinstance(given, Value):
            return ops.cast(given, self.dtype)
        return (ops.literal if isinstance(given, Dim) else constant)(given, self.dtype)

    def operand(self, name: str) -> Any:
        """Likewise, but a number or None stays as it is."""
        return self.tensor(name) if isinstance(self.given[name], Value) else self.given[name]

    def per_axis(self, name: str, default: Any = None) -> Any:
        """ATen lets a list of one number stand for all axes."""
        value = self.given.get(name) or default
        if not isinstance(value, list | tuple):
            return value
        return value[0] if len(value) == 1 else tuple(value)


Function = TypeVar("Function", bound=Callable[[Call], Any])
OPERATORS: dict[str, Callable[[Call], Value | Sequence[Value]]] = {}
LAYERS: set[str] = set()
"""The operations that are worth leaving PyTorch for. Others join them where they are adjacent."""


def operator(*names: str, is_layer: bool = False) -> Callable[[Function], Function]:
    """A name with a * stands for those of 1 to 3 dimensions."""

    def register(function: Function) -> Function:
        spelled = {name.replace("*", f"{rank}d") for name in names for rank in (1, 2, 3)}
        OPERATORS.update(dict.fromkeys(spelled, function))
        LAYERS.update(spelled if is_layer else ())
        return function

    return register


layer = partial(operator, is_layer=True)
