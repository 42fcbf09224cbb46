"""Reorders."""

from hlprims.engine.registry import Option, Primitive, register
from hlprims.ops.reorder.reference import reorder
from hlprims.problems import activations, notation, types
from hlprims.problems.checks import one_of
from hlprims.problems.reorder import Copy
from hlprims.problems.tensor import LAYOUTS, Tensor
from hlprims.schedules.reorder.knobs import CopySchedule

DTYPES = (*types.FLOATS, "float64", "int64", "int32", "int16", "uint32", "uint16", *types.BYTES)


def between(shape: tuple[int, ...], layout: str, to: str, dtype: str) -> Copy:
    activations.check_rank("x", shape)
    source = Tensor("x", shape, one_of("layout", layout, LAYOUTS), dtype, labels=("mb", "c"))
    return Copy(source, one_of("layout", to, LAYOUTS))


def _parse(text: str, layout: str, to: str, dtype: str) -> Copy:
    return between(notation.parse_shape(text), layout, to, one_of("dtype", dtype, DTYPES))


REORDER = register(
    Primitive(
        "reorder",
        (CopySchedule,),
        _parse,
        reorder,
        {
            "layout": Option("plain", "the input's layout"),
            "to": Option("channels_last", "the result's layout"),
            "dtype": Option("float32", "the type of the data"),
        },
    )
)
