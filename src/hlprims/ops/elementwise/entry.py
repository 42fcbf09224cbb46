"""Elementwise chains."""

from collections.abc import Sequence
from dataclasses import replace

from hlprims.engine.registry import Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.ops import strided
from hlprims.ops.elementwise.reference import elementwise
from hlprims.ops.options import POST, with_last_place
from hlprims.problems import notation, scalar, types
from hlprims.problems import post as posts
from hlprims.problems.elementwise import Elementwise
from hlprims.schedules.elementwise.knobs import ElementwiseSchedule


def _parse(text: str, layout: str, to: str, dtype: str, post: Sequence[str]) -> Elementwise:
    """Any further shapes, as in 8x64x7x7:8x64x1x1, are those of the operands in turn."""
    first, *others = text.split(":")
    x = strided.parse_input(first, layout, dtype, (*types.FLOATS, *types.BYTES))
    x = types.quantized(x) if dtype in types.BYTES else x
    y = strided.result_like(x, to and strided.parse_layout(to, x.shape))
    y = replace(y, dtype=types.result_type(x), quantization=None)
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
            "dtype": Option("float32", "float32 or bfloat16, or uint8 or int8 that are quantised"),
            "post": POST,
        },
        tolerance=_tolerance,
    )
)
