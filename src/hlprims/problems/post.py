"""Post-ops: a scalar expression as users write it, and the arrays that it reads."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hlprims.problems import types
from hlprims.problems.checks import one_of, real, whole
from hlprims.problems.scalar import (
    BINARY,
    COMPARISONS,
    CONVERSIONS,
    FUNCTIONS,
    STORED_DTYPES,
    Expression,
    Op,
    computed_type,
)
from hlprims.problems.tensor import Tensor, ordered

MAX_POST_OPS = 32
PREVIOUS_OUT = "out"
"""The name of the input through which `sum` reads what the output held."""

NAMES = [
    name
    for name, function in FUNCTIONS.items()
    if "float32" in function.dtypes
    and name not in (*COMPARISONS, *CONVERSIONS, "load", "where", "custom")
]
"""The functions that text may name."""
_ALIASES = {"silu": "swish", "logistic": "sigmoid"}
"""PyTorch's and oneDNN's names."""


def with_numbers(name: str, *values: object) -> Op:
    """Return the post-op with its numbers checked, and rounded as the kernel will see them."""
    numbers = []
    for parameter, value in zip(FUNCTIONS[name].parameters, values, strict=True):
        with np.errstate(over="ignore"):
            number = float(np.float32(real(f"{name}'s {parameter}", value)))
        if name not in BINARY and (math.isnan(number) or (math.isinf(number) and name != "clip")):
            raise ValueError(f"{name}'s {parameter} must be finite in float32, not {value}")
        numbers.append(number)
    if name == "clip" and numbers[0] > numbers[1]:
        raise ValueError(f"clip's lo must not exceed its hi, but got {values[0]} and {values[1]}")
    return Op(name, tuple(numbers))


def quantize(scale: object, zero_point: object, dtype: object) -> Op:
    name = types.byte_type(dtype)
    numbers = tuple(map(float, types.checked_parameters(scale, zero_point, name)))
    return Op("quantize", numbers, dtype=name)


def with_operand(op: Op, position: int, like: Tensor, result: Tensor) -> Op:
    """Give the post-op an array of this shape and type, lined up as NumPy would."""
    name, shape, rank = operand_name(position), like.shape, len(result.shape)
    if op.name == "prelu" and shape not in ((), (1,), result.shape[1:2]):
        raise ValueError(f"prelu takes one slope or {result.shape[1]}, not shape {shape}")
    first = _first_axis(op.name, shape, rank)
    is_whole = len(shape) == rank
    alike = is_whole and shape[1:] == result.shape[1:]
    labels = [result.label(axis) if n != 1 or alike else "" for axis, n in enumerate(shape, first)]
    if is_whole:
        # Its batch has a label of its own, since at each call it may be 1 or the result's.
        labels[0] = f"{name}_mb"
    # It takes the result's gaps only if it has them already, as when it is `out` itself.
    is_apart = result.has_gaps and like.layout != result.layout
    layout = ordered(result.order) if is_apart else result.layout
    operand = Tensor(name, shape, layout if alike else "plain", like.dtype, tuple(labels))
    if like.quantization:
        types.check_one_scale(like)
        return replace(op, operand=types.quantized(operand))
    # An operand of any other type is refused later, as one that should have had this one.
    fits = computed_type(like.dtype) == op.dtype
    return replace(op, operand=operand if fits else replace(operand, dtype=op.dtype))


def aligned(op: Op, rank: int) -> Tensor:
    """Return the operand's bytes with the result's rank, and length 1 where it broadcasts."""
    assert op.operand
    shape, before = op.operand.shape, max(_first_axis(op.name, op.operand.shape, rank), 0)
    shape = (1,) * before + shape + (1,) * (rank - before - len(shape))
    return replace(op.operand, shape=shape, labels=("",) * before + op.operand.labels)


def _first_axis(name: str, shape: tuple[int, ...], rank: int) -> int:
    return 1 if name == "prelu" and len(shape) < rank else rank - len(shape)


def parse(texts: Sequence[str], result: Tensor, data: Tensor) -> Expression:
    """Read entries such as "relu" and "clip(0, 6)", or any that `written` gives.

    A bare "add" takes an array with the result's shape and the type of the layer's `data`.
    """
    chain, dtypes = list[Op](), [computed_type(result.dtype)]
    for position, text in enumerate(texts):
        call = re.fullmatch(r"\s*(\w+)\s*(?:\((.*)\))?\s*", text.lower())
        name = _ALIASES.get(call[1], call[1]) if call else text
        if name not in FUNCTIONS or name == "custom":
            one_of("a post-op", name, [*NAMES, "quantize"])
        words = call[2].split(",") if call and call[2] and call[2].strip() else []
        words = [word.strip() for word in words]
        reads = [int(word[1:] or -1) for word in words if re.fullmatch("v[0-9]{0,9}", word)]
        words, reads = words[len(reads) :], reads or [-1] * (name != "load")
        if max(reads, default=0) > position:
            raise ValueError(f"{text!r} reads a value that comes after it")
        if name == "quantize":
            op, like = _parse_quantize(text, words), None
        else:
            slopes = Tensor("slopes", result.shape[1:2])
            usual = slopes if name == "prelu" else replace(data, shape=result.shape)
            op, like = _parse_arguments(name, text, words, [dtypes[i] for i in reads], usual)
        op = replace(op, reads=tuple(reads))
        chain.append(with_operand(op, position, like, result) if like else op)
        dtypes.append(computed_type(op.result_type))
    return tuple(chain)


def written(op: Op) -> str:
    """Return its text, with all digits of its numbers, and [] around a shape like a number."""
    name, _, rest = str(op).partition("(")
    words, first = rest[:-1].split(", "), len(op.reads) * (op.reads != (-1,))
    if op.operand and len(op.operand.shape) < 2:
        words[first] = f"[{words[first]}]"
    for place, number in enumerate(op.numbers, first):
        if words[place : place + 1] == [f"{number:g}"] and np.float32(words[place]) != number:
            words[place] = str(np.float32(number))
    return f"{name}({', '.join(words)})" if rest else name


def _parse_arguments(
    name: str, text: str, words: list[str], reads: list[str], usual: Tensor
) -> tuple[Op, Tensor | None]:
    """Return an operation that reads values of these types, and what its operand is like."""
    (arity, dtypes, parameters), like = FUNCTIONS[name], None
    if name in CONVERSIONS and len(words) == len(reads) == 1:
        return Op(name, dtype=one_of(f"{name}'s type", words[0], STORED_DTYPES)), None
    is_shape = bool(words and re.fullmatch(r"[0-9]+(x[0-9]+)+|\[[0-9]*\]", words[0]))
    if len(reads) == arity - 1 and len(words) <= 2 * is_shape:
        op, like = Op(name), _parse_operand(*words) if words else usual
    elif len(reads) == arity > 1 and not words:
        op = Op(name)
    else:
        values = [*words, *list(parameters.values())[len(words) :]]
        try:
            numbers = [float(value) for value in values if value is not None]
        except ValueError:
            numbers = []
        is_whole = len(reads) == 1 and name not in CONVERSIONS and (arity == 1 or numbers)
        if not (is_whole and len(numbers) == len(parameters) == len(values)):
            raise ValueError(f"expected {name}({', '.join(parameters)}), not {text!r}")
        op = with_numbers(name, *numbers)
    loaded = "float32" if not like or like.quantization else computed_type(like.dtype)
    dtype = [*reads, loaded][name == "where"]
    return replace(op, dtype=dtype if dtype in dtypes else dtypes[0]), like


def _parse_operand(shape: str, type_name: str = "float32") -> Tensor:
    sizes = tuple(whole("a size", int(size), 1) for size in re.findall("[0-9]+", shape))
    dtype = type_name.removeprefix("quantized ")
    allowed = STORED_DTYPES if dtype == type_name else types.BYTES
    like = Tensor("operand", sizes, dtype=one_of("an operand's type", dtype, allowed))
    return like if dtype == type_name else types.quantized(like)


def _parse_quantize(text: str, words: list[str]) -> Op:
    try:
        scale, zero_point, dtype = [*words, *["", "0", "uint8"][len(words) :]]
        numbers = float(scale), int(zero_point)
    except ValueError:
        raise ValueError(f"expected quantize(scale, zero_point, dtype), not {text!r}") from None
    return quantize(*numbers, one_of("quantize's dtype", dtype, types.BYTES))


def operand_name(position: int) -> str:
    return f"post{position}"


def operands(chain: Expression, result: Tensor) -> tuple[Tensor, ...]:
    """Return the arrays that a chain reads, in order."""
    arrays = [
        replace(op.operand, in_place=_lies_like(op.operand, result)) for op in chain if op.operand
    ]
    if any(op.name == "sum" for op in chain):
        arrays.append(replace(result, name=PREVIOUS_OUT, in_place=True))
    return tuple(arrays)


def check(chain: Expression, result: Tensor) -> None:
    if len(chain) > MAX_POST_OPS:
        raise ValueError(f"post has {len(chain)} entries; the limit is {MAX_POST_OPS}")
    for position, op in enumerate(chain):
        if op.operand and not broadcasts(aligned(op, len(result.shape)).shape, result.shape):
            raise ValueError(
                f"post[{position}]: the operand of {op.name} has shape {op.operand.shape}, "
                f"which does not broadcast to the result's {result.shape}"
            )


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def batch_labels(chain: Expression) -> tuple[str, ...]:
    """Return the labels that a problem with this chain must add to its dynamic ones."""
    labels = (op.operand.label(0) for op in chain if op.operand)
    return tuple(label for label in labels if label.endswith("_mb"))


def resized(chain: Expression, sizes: Mapping[str, int]) -> Expression:
    return tuple(
        replace(op, operand=op.operand.resized(sizes)) if op.operand else op for op in chain
    )


def _lies_like(operand: Tensor, result: Tensor) -> bool:
    return all(getattr(operand, k) == getattr(result, k) for k in ("shape", "layout", "dtype"))


def reshaped(chain: Expression, rank: int, reshape: Callable[[Tensor], Tensor]) -> Expression:
    """Align each operand with a result of this rank, then reshape it as the result will be."""
    return tuple(
        replace(op, operand=reshape(aligned(op, rank))) if op.operand else op for op in chain
    )
