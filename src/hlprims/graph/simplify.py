"""The passes, in their order."""

from hlprims.graph import (
    activations,
    algorithms,
    folding,
    fusion,
    patterns,
    precision,
    quantization,
    requantization,
)
from hlprims.graph.ir import Graph
from hlprims.problems.checks import one_of

DTYPES = ("float32", "bfloat16")


def simplify(graph: Graph, dtype: str = "float32", algorithm: str = "auto") -> Graph:
    activations.recognise(graph)
    patterns.recognise(graph)
    folding.fold_pads(graph)
    folding.fold_affine(graph)
    quantization.keep_bytes(graph)
    fusion.fuse(graph)
    requantization.fold_scales(graph)
    algorithms.choose(graph, algorithm)
    if one_of("dtype", dtype, DTYPES) == "bfloat16":
        precision.narrow(graph)
    return graph
