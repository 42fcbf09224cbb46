"""A `post=` list, taken apart into what is compiled and the arrays that it reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from hlprims.engine.arrays import Array
from hlprims.problems import post
from hlprims.problems.tensor import Tensor


class Step:
    """One entry of a `post=` list. The functions in `hp.post` make them."""

    __slots__ = ("_text", "op", "operand")

    def __init__(self, op: post.PostOp, operand: Any = None) -> None:
        if operand is None and not op.numbers and op.name in (*post.BINARY, "prelu"):
            raise TypeError(f"{op.name} takes a number or an array, not None")
        self.op, self.operand = op, operand
        arguments = ["array"] if operand is not None else [*map(repr, op.numbers), op.fingerprint]
        self._text = f"{op.name}({', '.join(filter(None, arguments))})"

    def __repr__(self) -> str:
        return self._text


def operands(steps: Sequence[Step]) -> dict[str, Any]:
    """Check the list, and return its arrays by name."""
    if not isinstance(steps, list | tuple):
        raise TypeError(f"post must be a list such as [hp.post.relu()], not {steps!r}")
    arrays = {}
    for position, step in enumerate(steps):
        if not isinstance(step, Step):
            raise TypeError(
                f"post[{position}] must be made by a call such as hp.post.relu(), not {step!r}"
            )
        if step.operand is not None:
            arrays[post.operand_name(position)] = step.operand
    return arrays


def chain(steps: Sequence[Step], arrays: Mapping[str, Array], result: Tensor) -> post.Chain:
    return tuple(
        step.op
        if step.operand is None
        else post.with_operand(step.op, i, arrays[post.operand_name(i)].shape, result)
        for i, step in enumerate(steps)
    )
