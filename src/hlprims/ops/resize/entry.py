"""Resampling."""

from dataclasses import replace

from hlprims.engine.registry import Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.ops import strided
from hlprims.ops.options import LAYOUT
from hlprims.ops.resize.reference import resize
from hlprims.problems import types
from hlprims.problems.checks import one_of
from hlprims.problems.resize import COORDINATES, ROUNDINGS, Resize
from hlprims.problems.tensor import Tensor
from hlprims.schedules.resize.knobs import ResizeSchedule


def _parse(text: str, layout: str, to: str, dtype: str, by_scale: bool, **how: str) -> Resize:
    shape, size = Resize.parse_shapes(text)
    x = Tensor("x", shape, layout, one_of("dtype", dtype, (*types.FLOATS, *types.BYTES)))
    scales = tuple(out / given for out, given in zip(size, shape[2:], strict=True)) * by_scale
    problem = Resize.of(types.quantized(x) if dtype in types.BYTES else x, size, scales, **how)
    return replace(problem, y=replace(problem.y, layout=to or layout))


def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, Resize)
    return strided.rounding(job) if job.problem.mode == "linear" else 0


RESIZE = register(
    Primitive(
        "resize",
        (ResizeSchedule,),
        _parse,
        resize,
        {
            "layout": LAYOUT,
            "to": strided.TO,
            "dtype": Option("float32", "float32 or bfloat16, or uint8 or int8 that are quantised"),
            "mode": Option("nearest", "nearest or linear"),
            "coordinates": Option("half_pixel", ", ".join(COORDINATES)),
            "rounding": Option("", f"for nearest: {', '.join(ROUNDINGS)} (default: PyTorch's)"),
            "by_scale": Option(False, "keep the ratio of the sizes, where they change at run time"),
        },
        tolerance=_tolerance,
    )
)
