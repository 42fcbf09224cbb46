"""A `post=` list, taken apart into what is compiled and the arrays that it reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from hlprims.engine.arrays import Array, typed
from hlprims.engine.memory import matrix_layout_of
from hlprims.problems import post, scalar
from hlprims.problems.tensor import Tensor


class Step:
    """One entry of a `post=` list. The functions in `hp.post` make them."""

    __slots__ = ("_text", "op", "operand")

    def __init__(self, op: scalar.Op, operand: Any = None) -> None:
        if op.dtype not in (dtypes := scalar.FUNCTIONS[op.name].dtypes):
            raise TypeError(f"{op.name} takes {' or '.join(dtypes)}, not {op.dtype}")
        self.op, self.operand = op, operand
        words = ["array"] if operand is not None else [*map(repr, op.numbers), op.fingerprint]
        words += [op.dtype] * (op.dtype != "float32") + [f"reads={op.reads}"] * (op.reads != (-1,))
        self._text = f"{op.name}({', '.join(filter(None, words))})"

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


def chain(steps: Sequence[Step], arrays: Mapping[str, Array], result: Tensor) -> scalar.Expression:
    def with_operand(position: int, op: scalar.Op) -> scalar.Op:
        array = arrays[name := post.operand_name(position)]
        like = Tensor(name, array.shape, matrix_layout_of(array) if result.has_gaps else "plain")
        return post.with_operand(op, position, typed(like, array), result)

    return tuple(s.op if s.operand is None else with_operand(i, s.op) for i, s in enumerate(steps))
