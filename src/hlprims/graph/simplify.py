"""The passes, in their order."""

from collections.abc import Callable
from functools import partial

from hlprims.graph import (
    activations,
    algorithms,
    folding,
    fusion,
    long_filters,
    low_bit,
    patterns,
    precision,
    quantization,
    requantization,
    sharing,
)
from hlprims.graph.calibration import Calibration, Observer
from hlprims.graph.ir import Graph
from hlprims.problems.checks import one_of

DTYPES = ("float32", "bfloat16", "int16", "int8")
Precision = str | Calibration | Observer
"""One of `DTYPES`, or a pass that goes with one."""


def checked(dtype: Precision) -> Precision:
    return dtype if isinstance(dtype, Calibration | Observer) else one_of("dtype", dtype, DTYPES)


def name_of(dtype: Precision) -> str:
    return dtype if isinstance(dtype, str) else dtype.dtype


def passes(dtype: Precision, algorithm: str) -> list[Callable[[Graph], None]]:
    name = name_of(dtype)
    pairs = [] if isinstance(dtype, str) else [dtype, quantization.keep_bytes, fusion.fuse_post_ops]
    return [
        low_bit.keep_codes,
        activations.recognise,
        patterns.recognise,
        folding.fold_pads,
        folding.fold_affine,
        quantization.keep_bytes,
        *[long_filters.shorten] * ((dtype, algorithm) == ("float32", "auto")),
        folding.lift_over_reshapes,
        fusion.fuse_post_ops,
        *pairs,
        requantization.fold_scales,
        partial(algorithms.choose, algorithm=algorithm),
        *[precision.narrow] * (name == "bfloat16"),
        *[partial(precision.round_products, dtype=name)] * name.startswith("int"),
        fusion.fuse,
        fusion.pass_scales,
        folding.fold_rows,
        sharing.share,
    ]


def simplify(graph: Graph, dtype: Precision = "float32", algorithm: str = "auto") -> Graph:
    for effect in graph.effects:
        for body in effect.op.bodies if effect.op else ():
            simplify(body, name_of(dtype), algorithm)
    for rewrite in passes(dtype, algorithm):
        rewrite(graph)
    return graph
