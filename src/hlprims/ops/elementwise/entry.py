"""Elementwise chains."""

from collections.abc import Sequence
from dataclasses import replace

from hlprims.engine.registry import Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.ops import strided
from hlprims.ops.elementwise.reference import elementwise
from hlprims.ops.options import POST, with_last_place
from hlprims.problems import guards, notation, scalar, types
from hlprims.problems import post as posts
from hlprims.problems.elementwise import Elementwise
from hlprims.problems.tensor import Tensor
from hlprims.schedules.elementwise.knobs import ElementwiseSchedule


def _parse(
    text: str, layout: str, to: str, dtype: str, raw: bool, post: Sequence[str]
) -> Elementwise:
    """Any further shapes, as in 8x64x7x7:8x64x1x1, are those of the operands in turn."""
    first, *others = text.split(":")
    x = strided.parse_input(first, layout, dtype, scalar.STORED_DTYPES)
    x = types.quantized(x) if dtype in types.BYTES and not raw else x
    y = replace(strided.result_like(x), dtype="float32" if x.quantization else dtype)
    operands = (op.operand for op in posts.parse(post, y, x) if op.name != "prelu")
    shape = guards.broadcast(x.shape, *(each.shape for each in operands if each))
    usual = y.layout if len(shape) == len(x.shape) else "plain"
    y = Tensor("y", shape, strided.parse_layout(to, shape) if to else usual, y.dtype)
    chain = list(posts.parse(post, y, x))
    places = [place for place, op in enumerate(chain) if op.operand]
    if len(others) > len(places):
        raise ValueError(f"it has {len(others)} shapes of operands, but post takes {len(places)}")
    for place, shape in zip(places, map(notation.parse_shape, others), strict=False):
        chain[place] = posts.with_operand(chain[place], place, replace(x, shape=shape), y)
    return Elementwise(x, scalar.finished(tuple(chain), y), post=tuple(chain)).labelled()


@with_last_place
def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, Elementwise)
    return 0 if scalar.is_exact(job.problem.post) else 1e-5


ELEMENTWISE = register(
    Primitive(
        "elementwise",
        (ElementwiseSchedule,),
        _parse,
        elementwise,
        {
            "layout": strided.LAYOUT,
            "to": strided.TO,
            "dtype": Option("float32", "that of x; uint8 and int8 are quantised"),
            "raw": Option(False, "uint8 and int8 are plain integers"),
            "post": POST,
        },
        tolerance=_tolerance,
    )
)
