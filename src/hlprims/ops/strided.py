"""What the entries and the functions of primitives on arrays of any rank share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hlprims.engine import chains
from hlprims.engine.arrays import Array, dtype_of, typed
from hlprims.engine.memory import strided_layout_of
from hlprims.engine.registry import Option
from hlprims.generators.job import Job
from hlprims.ops.arguments import data_type
from hlprims.problems import activations, notation
from hlprims.problems.checks import one_of
from hlprims.problems.scalar import Expression
from hlprims.problems.tensor import (
    CHANNEL_BLOCKS,
    LAYOUTS,
    ORDER,
    Layout,
    Tensor,
    ordered,
    parse_order,
)
from hlprims.problems.types import FLOATS

LAYOUT = Option("plain", f'{", ".join(LAYOUTS)}, or the axes in the order of memory, such as "acb"')
TO = Option("", "the result's layout, if it is not the input's")


def parse_layout(text: str, shape: tuple[int, ...]) -> Layout:
    if re.fullmatch(ORDER, text):
        return parse_order(text, len(shape))
    if one_of("layout", text, LAYOUTS) != "plain":
        activations.check_rank("x", shape)
    return text


def parse_input(text: str, layout: str, dtype: str, allowed: Sequence[str] = FLOATS) -> Tensor:
    shape = notation.parse_shape(text)
    return Tensor("x", shape, parse_layout(layout, shape), one_of("dtype", dtype, allowed))


def parse_axes(text: str) -> list[int]:
    if not re.fullmatch(r"-?[0-9]+(,-?[0-9]+)*", text):
        raise ValueError(f"axis must be such as -1 or 2,3, not {text!r}")
    return [int(axis) for axis in text.split(",")]


def tensor_of(
    name: str,
    arrays: Mapping[str, Array],
    allowed: Sequence[str] = FLOATS,
    may_be_quantized: bool = False,
) -> Tensor:
    """Describe an argument as it lies in memory."""
    array = arrays[name]
    (data_type if may_be_quantized else dtype_of)(name, array, allowed)
    return typed(Tensor(name, array.shape, strided_layout_of(array)), array)


def result_like(x: Tensor, layout: Layout | None = None) -> Tensor:
    """Return a result with the shape of an input. It lies alike too, but has no gaps."""
    dense = x.layout if x.layout in CHANNEL_BLOCKS else ordered(x.order)
    return replace(x, name="y", layout=layout or dense)


def as_out_lies(y: Tensor, arrays: Mapping[str, Array]) -> Tensor:
    """Give a result the layout of `out`, if there is one that could hold it."""
    fits = "out" in arrays and arrays["out"].shape == y.shape
    return replace(y, layout=strided_layout_of(arrays["out"])) if fits else y


def rounding(job: Job) -> float:
    """Allow for a few float32 steps, which may tip a narrow result by one of its own."""
    y = job.problem.outputs[0]
    return 2**-4 if y.quantization else 2**-7 if y.dtype == "bfloat16" else 3e-6


def chain(steps: Sequence[chains.Step], arrays: Mapping[str, Array], result: Tensor) -> Expression:
    """Return the post-ops, with each operand read where it lies."""
    return tuple(
        replace(op, operand=replace(op.operand, layout=strided_layout_of(arrays[op.operand.name])))
        if op.operand
        else op
        for op in chains.chain(steps, arrays, result)
    )
