"""Elementwise chains."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlprims.engine import chains
from hlprims.engine.arrays import Array
from hlprims.engine.memory import strided_layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops import strided
from hlprims.ops.elementwise.entry import ELEMENTWISE
from hlprims.problems import guards, scalar, types
from hlprims.problems import post as posts
from hlprims.problems.elementwise import Elementwise
from hlprims.problems.tensor import Tensor


@primitive
def elementwise(
    x: Any,
    post: Sequence[chains.Step],
    *,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Apply a chain of post-ops to `x`, in one pass. `x` and the operands broadcast together.

    `x` is float32 or bfloat16, as the result then is, or `Quantized`, which gives float32. With no
    post-ops this is a copy into the layout of `out`.
    """
    arrays = {"x": x} | chains.operands(post)
    return Request(ELEMENTWISE, _describe, arrays, (post,), out, isa, schedule)


def _describe(arrays: Mapping[str, Array], post: Sequence[chains.Step]) -> Elementwise:
    x = strided.tensor_of("x", arrays, scalar.STORED_DTYPES, may_be_quantized=True)
    types.check_one_scale(x)
    names = [
        "x",
        *(posts.operand_name(i) for i, step in enumerate(post) if step.op.name != "prelu"),
    ]
    shapes = {name: arrays[name].shape for name in names if name in arrays}
    try:
        shape = guards.broadcast(*shapes.values())
    except ValueError:
        listed = " and ".join(map(str, shapes.values()))
        raise ValueError(
            f"x and the operands have shapes {listed}, which do not broadcast"
        ) from None
    # The result lies like the first array that has its whole shape.
    layout = next((strided_layout_of(arrays[k]) for k in shapes if shapes[k] == shape), "plain")
    y = Tensor("y", shape, layout, "float32" if x.quantization else x.dtype)
    y = strided.as_out_lies(strided.result_like(y), arrays)
    chain = strided.chain(post, arrays, y if shape else replace(y, shape=(1,)))
    return Elementwise(x, scalar.finished(chain, y), post=chain).labelled()
