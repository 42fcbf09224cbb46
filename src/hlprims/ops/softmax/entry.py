"""Softmax."""

from hlprims.engine.registry import Option, Primitive, register
from hlprims.ops import strided
from hlprims.ops.options import DTYPE
from hlprims.ops.softmax.reference import softmax
from hlprims.problems.checks import axis_of
from hlprims.problems.softmax import Softmax
from hlprims.schedules.reduction.knobs import SoftmaxSchedule


def _parse(text: str, layout: str, to: str, dtype: str, axis: str, logarithm: bool) -> Softmax:
    x = strided.parse_input(text, layout, dtype)
    y = strided.result_like(x, to and strided.parse_layout(to, x.shape))
    return Softmax(x, y, (axis_of(int(axis), len(x.shape)),), log=logarithm).labelled()


SOFTMAX = register(
    Primitive(
        "softmax",
        (SoftmaxSchedule,),
        _parse,
        softmax,
        {
            "layout": strided.LAYOUT,
            "to": strided.TO,
            "dtype": DTYPE,
            "axis": Option("-1", "the axis whose results add up to 1"),
            "logarithm": Option(False, "give the logarithms"),
        },
        tolerance=strided.rounding,
    )
)
