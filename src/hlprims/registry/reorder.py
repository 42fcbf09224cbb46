"""Reorders, and the packing of other primitives' inputs."""

import re
from dataclasses import replace

from hlprims.problems import maps
from hlprims.problems.checks import one_of
from hlprims.problems.copy import Copy
from hlprims.problems.tensor import LAYOUTS, Layout, Tensor
from hlprims.references.reorder import reorder
from hlprims.registry.job import Algorithm, Job
from hlprims.registry.primitive import Option, Primitive
from hlprims.schedules.knobs.copy import CopySchedule
from hlprims.schedules.targets import Target

COPY = Algorithm("copy", "copy.copy", "copy.copy", CopySchedule)
DTYPES = ("float32", "bfloat16", "float64", "int64", "int32", "int16", "uint32", "uint16", "uint8")


def packing(source: Tensor, layout: Layout, target: Target, dynamic: tuple[str, ...] = ()) -> Job:
    """Return the job that copies a tensor into a layout of a kernel's own."""
    labels = tuple(source.label(axis) or f"axis{axis}" for axis in range(len(source.shape)))
    problem = Copy(replace(source, labels=labels), layout, dynamic=dynamic)
    return Job(COPY, problem, CopySchedule.default(problem, target), target)


def between(shape: tuple[int, ...], layout: str, to: str, dtype: str) -> Copy:
    maps.check_rank("x", shape)
    source = Tensor("x", shape, one_of("layout", layout, LAYOUTS), dtype, labels=("mb", "c"))
    return Copy(source, one_of("layout", to, LAYOUTS))


def _parse(text: str, layout: str, to: str, dtype: str) -> Copy:
    if not re.fullmatch(r"[0-9]+(x[1-9][0-9]*)*", text):
        raise ValueError("expected a shape such as 1x64x56x56")
    return between(tuple(map(int, text.split("x"))), layout, to, one_of("dtype", dtype, DTYPES))


REORDER = Primitive(
    "reorder",
    (COPY,),
    _parse,
    {
        "layout": Option("plain", "the input's layout"),
        "to": Option("channels_last", "the result's layout"),
        "dtype": Option("float32", "the type of the data"),
    },
    reorder,
)
