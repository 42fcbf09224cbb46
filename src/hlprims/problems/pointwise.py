"""One function of up to three arrays of any type: what a model needs beside its post-ops."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hlprims.problems.checks import one_of
from hlprims.problems.elementwise import Elementwise
from hlprims.problems.tensor import Layout, Tensor
from hlprims.problems.types import FLOATS

INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
DTYPES = (*FLOATS, "bool", *INTEGERS)
INNER_DTYPES = (*DTYPES, "float64")
"""A model may have float64 inside, but not as an input or an output."""
INEXACT = ("erf", "sin", "cos", "exp", "log", "tanh")
_OF_A_FLOAT = (*INEXACT, "abs", "sqrt", "floor", "ceil", "round", "round_to_half")
COMPARISONS = ("equal", "less", "less_equal")
_ARITHMETIC = ("add", "sub", "mul", "div", "mod", "fmod", "pow", "maximum", "minimum")
FUNCTIONS = {
    **dict.fromkeys(("cast", *_OF_A_FLOAT), 1),
    **dict.fromkeys((*_ARITHMETIC, *COMPARISONS, "and", "or", "xor"), 2),
    "where": 3,
}
"""With the arrays that each takes."""


@dataclass(frozen=True)
class Pointwise(Elementwise):
    """Integers wrap, divide towards 0, and give 0 for a divisor of 0. `where` chooses by `x`."""

    function: str = "cast"
    second: Tensor | None = None
    third: Tensor | None = None

    @classmethod
    def of(
        cls, function: str, arguments: list[Tensor], to: str = "", layout: Layout = "plain"
    ) -> Self:
        """`to` is the type of a cast."""
        count = FUNCTIONS[one_of("function", function, FUNCTIONS)]
        dtypes = [one_of("a type", tensor.dtype, INNER_DTYPES) for tensor in arguments]
        if len(arguments) != count or len(set(dtypes[function == "where" :])) > 1:
            raise TypeError(f"{function} takes {count} arrays of one type, not {', '.join(dtypes)}")
        if function in ("erf", "mod", "fmod") and dtypes[0] == "float64":
            raise TypeError(f"{function} does not take float64")
        if function in ("and", "or", "xor") and "float" in dtypes[0]:
            raise TypeError(f"{function} takes booleans or integers, not {dtypes[0]}")
        if function in (*_OF_A_FLOAT, "pow") and "float" not in dtypes[0]:
            raise TypeError(f"{function} takes floats, not {dtypes[0]}")
        if function in _ARITHMETIC and dtypes[0] == "bool":
            raise TypeError(f"{function} takes numbers, not booleans")
        dtype = to if function == "cast" else "bool" if function in COMPARISONS else dtypes[-1]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in arguments))
        y = Tensor("y", shape, layout, one_of("a type", dtype, INNER_DTYPES))
        named = zip(("x", "second", "third"), arguments, strict=False)
        given = {name: replace(tensor, name=name) for name, tensor in named}
        return cls(
            given["x"], y, function=function, second=given.get("second"), third=given.get("third")
        )

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.x, *filter(None, (self.second, self.third)))

    def _words(self) -> list[str]:
        shapes = ("x".join(map(str, tensor.shape)) for tensor in self.inputs[1:])
        return [f"{self.function}({', '.join(shapes)})", self.y.dtype]
