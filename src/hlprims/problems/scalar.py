"""A scalar expression: what a kernel computes from each of its results before it stores it.

It is a typed DAG in topological order. Value 0 is the kernel's own result, each operation adds a
value, and the last is stored. In a list of post-ops, each reads only the one before it.

bfloat16 and float16 are computed in float32, and rounded by a cast or a store. Integers wrap,
divide towards 0, and give 0 for a divisor of 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hlprims.problems.tensor import Quantization, Tensor
from hlprims.problems.types import BYTES, FLOATS, HALVES

INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
DTYPES = (*FLOATS, "bool", *INTEGERS)
INNER_DTYPES = (*DTYPES, "float64")
"""Those that a model may have inside."""
STORED_DTYPES = (*INNER_DTYPES, "float16")
"""Those of its inputs and outputs."""
_REALS = ("float32", "float64")

BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
COMPARISONS = ("equal", "less", "less_equal")
CONVERSIONS = ("cast", "reinterpret")
"""They take any type. `reinterpret` to 16 bits takes a float32 to stand for a float16."""
_DIRECT = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
TRIGONOMETRY = (*_DIRECT, *(f"a{name}" for name in _DIRECT))


class Function(NamedTuple):
    arity: int = 1
    dtypes: tuple[str, ...] = ("float32",)
    parameters: Mapping[str, float | None] = {}
    """Its numbers, with their defaults. With an arity of 2, one may be the second argument."""


FUNCTIONS = {
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "log1p", "erf"), Function(1, _REALS)),
    **dict.fromkeys(TRIGONOMETRY, Function(1, _REALS)),
    **dict.fromkeys(("round", "floor", "ceil", "round_to_half"), Function(1, _REALS)),
    **dict.fromkeys(("square", "sigmoid", "softplus", "mish"), Function()),
    **dict.fromkeys(("hardsigmoid", "hardswish", "custom"), Function()),
    "relu": Function(parameters={"slope": 0}),
    "elu": Function(parameters={"alpha": 1}),
    "clip": Function(parameters={"lo": None, "hi": None}),
    "linear": Function(parameters={"scale": None, "shift": None}),
    "round_to_step": Function(parameters={"step": None, "least": None, "most": None}),
    "swish": Function(parameters={"beta": 1}),
    "gelu": Function(parameters={"approximate": 0}),
    "sum": Function(parameters={"scale": 1}),
    "prelu": Function(2),
    "pow": Function(2, _REALS, {"exponent": None}),
    **dict.fromkeys(BINARY, Function(2, (*_REALS, *INTEGERS), {"operand": None})),
    **dict.fromkeys(("mod", "fmod"), Function(2, ("float32", *INTEGERS))),
    **dict.fromkeys(("and", "or", "xor"), Function(2, ("bool", *INTEGERS))),
    **dict.fromkeys(("shift_left", "shift_right"), Function(2, INTEGERS)),
    **dict.fromkeys(COMPARISONS, Function(2, INNER_DTYPES)),
    **dict.fromkeys((*CONVERSIONS, "load"), Function(1, STORED_DTYPES)),
    "where": Function(3, INNER_DTYPES),
    "quantize": Function(1, BYTES),
}
"""`algorithms/scalar.py` has each in Halide, and `ops/scalar_reference.py` in NumPy."""


@dataclass(frozen=True)
class Op:
    """A function of some earlier values, then of its operand, and then of its numbers."""

    name: str
    numbers: tuple[float, ...] = ()
    """Compiled into the kernel."""
    operand: Tensor | None = None
    """An array that broadcasts to the result. In a canonical problem it has the result's rank."""
    reads: tuple[int, ...] = (-1,)
    """Indices among the values so far. A `load` reads none, and is just its operand."""
    dtype: str = "float32"
    """The type that it works in, or that a conversion or `quantize` gives."""
    fingerprint: str = ""
    """Identifies a `custom` function."""
    function: bytes = field(default=b"", repr=False, compare=False)
    """That function, as a serialised Halide pipeline."""

    @property
    def argument_types(self) -> list[str]:
        if self.name in CONVERSIONS:
            return []
        own = {"quantize": ["float32"], "where": ["bool", self.dtype, self.dtype]}
        return own.get(self.name, [self.dtype] * FUNCTIONS[self.name].arity)

    @property
    def result_type(self) -> str:
        return "bool" if self.name in COMPARISONS else self.dtype

    def __str__(self) -> str:
        words = [f"v{i}" if i >= 0 else "v" for i in self.reads] * (self.reads != (-1,))
        if self.numbers != tuple(FUNCTIONS[self.name].parameters.values()):
            words += [f"{number:g}" for number in self.numbers]
        if self.operand:
            words.append("x".join(map(str, self.operand.shape)))
            words += [self.operand.type_name] * (self.operand.dtype != "float32")
        words += [self.dtype] * (self.name in (*CONVERSIONS, "quantize"))
        return f"{self.name}({', '.join(words)})" if words else self.name


Expression = tuple[Op, ...]


def computed_type(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def finished(expression: Expression, result: Tensor) -> Tensor:
    """Check the types, and return a kernel's result in that which the expression leaves it in."""
    if not expression:
        return result
    dtypes = [computed_type(result.dtype)]
    for position, op in enumerate(expression):
        if op.name == "quantize" and position < len(expression) - 1:
            raise ValueError(f"post[{position}] is quantize, which must be the last of a chain")
        for found, needed in zip((dtypes[i] for i in op.reads), op.argument_types, strict=False):
            if found != needed:
                raise TypeError(
                    f"post-ops work in {needed}, but the result is {found}; give 8-bit data a "
                    f"scale with hp.Quantized, or cast the data with .astype(np.{needed})"
                )
        dtypes.append(computed_type(op.result_type))
    if op.name == "quantize":
        fixed = op.numbers[0], int(op.numbers[1])
        return replace(result, dtype=op.dtype, quantization=Quantization(fixed=fixed))
    keeps_type = op.name not in CONVERSIONS and dtypes[-1] == dtypes[0]
    return result if keeps_type else replace(result, dtype=op.result_type)


def is_light(expression: Expression) -> bool:
    """Whether it is so few instructions that a kernel can repeat it for a whole tile."""
    light = {*BINARY, "relu", "clip", "linear", "abs", "square", "sum", "prelu", "hardswish"}
    light.add("round_to_step")
    ops = [op for op in expression if op.name not in ("quantize", "round", "load", "cast")]
    return len(ops) <= 4 and all(op.name in light and op.dtype == "float32" for op in ops)


def is_exact(expression: Expression) -> bool:
    """Whether it keeps small integers small integers, so that tests can compare exactly."""
    exact = ("add", "sub", "maximum", "minimum", "relu", "clip", "abs", "sum", "prelu", "round")
    ops = (op for op in expression if op.name not in ("quantize", "load", "cast"))
    return all(op.name in exact and all(v.is_integer() for v in op.numbers) for op in ops)
