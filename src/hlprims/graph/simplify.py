"""The passes, in their order."""

from collections.abc import Callable
from functools import partial

from hlprims.graph import (
    activations,
    algorithms,
    folding,
    fusion,
    low_bit,
    patterns,
    precision,
    quantization,
    requantization,
    sharing,
)
from hlprims.graph.ir import Graph
from hlprims.problems.checks import one_of

DTYPES = ("float32", "bfloat16", "int16", "int8")


def passes(dtype: str, algorithm: str) -> list[Callable[[Graph], None]]:
    return [
        low_bit.keep_codes,
        activations.recognise,
        patterns.recognise,
        folding.fold_pads,
        folding.fold_affine,
        quantization.keep_bytes,
        folding.lift_over_reshapes,
        fusion.fuse_post_ops,
        requantization.fold_scales,
        partial(algorithms.choose, algorithm=algorithm),
        *[precision.narrow] * (one_of("dtype", dtype, DTYPES) == "bfloat16"),
        *[partial(precision.round_products, dtype=dtype)] * dtype.startswith("int"),
        fusion.fuse,
        fusion.pass_scales,
        folding.fold_rows,
        sharing.share,
    ]


def simplify(graph: Graph, dtype: str = "float32", algorithm: str = "auto") -> Graph:
    for effect in graph.effects:
        for body in effect.op.bodies if effect.op else ():
            simplify(body, dtype, algorithm)
    for rewrite in passes(dtype, algorithm):
        rewrite(graph)
    return graph
