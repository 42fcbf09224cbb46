"""Functions of arrays of any type. Only models call them."""

from dataclasses import replace

from hlprims.engine.registry import Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.ops import strided
from hlprims.ops.pointwise.reference import pointwise
from hlprims.problems.checks import one_of
from hlprims.problems.pointwise import DTYPES, FUNCTIONS, INEXACT, Pointwise
from hlprims.schedules.elementwise.knobs import PointwiseSchedule


def _parse(text: str, layout: str, dtype: str, operation: str, cast_to: str) -> Pointwise:
    x = strided.parse_input(text, layout, dtype, DTYPES)
    arguments = [x] * FUNCTIONS[one_of("operation", operation, FUNCTIONS)]
    if operation == "where":
        arguments[0] = replace(x, dtype="bool")
    return Pointwise.of(operation, arguments, cast_to, x.layout).labelled()


def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, Pointwise)
    return strided.rounding(job) if job.problem.function in (*INEXACT, "pow") else 0


POINTWISE = register(
    Primitive(
        "pointwise",
        (PointwiseSchedule,),
        _parse,
        pointwise,
        {
            "layout": strided.LAYOUT,
            "dtype": Option("float32", ", ".join(DTYPES)),
            "operation": Option("cast", ", ".join(FUNCTIONS)),
            "cast_to": Option("int32", "the type of a cast"),
        },
        tolerance=_tolerance,
    )
)
