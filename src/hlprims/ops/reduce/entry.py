"""Reductions."""

from hlprims.engine.registry import Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.ops import strided
from hlprims.ops.options import DTYPE
from hlprims.ops.reduce.reference import reduce
from hlprims.problems.checks import axes_of
from hlprims.problems.reduce import KINDS, Reduce
from hlprims.schedules.reduction.knobs import ReduceSchedule


def _parse(text: str, layout: str, dtype: str, kind: str, axis: str, keepdims: bool) -> Reduce:
    x = strided.parse_input(text, layout, dtype)
    return Reduce.of(x, kind, axes_of(strided.parse_axes(axis), len(x.shape)), keepdims).labelled()


def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, Reduce)
    return strided.rounding(job) if job.problem.kind == "mean" else 0


REDUCE = register(
    Primitive(
        "reduce",
        (ReduceSchedule,),
        _parse,
        reduce,
        {
            "layout": strided.LAYOUT,
            "dtype": DTYPE,
            "kind": Option("sum", ", ".join(KINDS)),
            "axis": Option("-1", "the axes to reduce, such as 2,3"),
            "keepdims": Option(False, "leave them in the result, with a size of 1"),
        },
        tolerance=_tolerance,
    )
)
