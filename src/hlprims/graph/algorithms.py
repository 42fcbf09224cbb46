"""What `algorithm=` means for one convolution of a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.ir import Graph
from hlprims.graph.jumps import before_jumps, is_jump
from hlprims.graph.kinds.kernels import Convolution
from hlprims.problems import window as windows
from hlprims.problems.checks import one_of
from hlprims.problems.conv import Conv
from hlprims.problems.types import BYTES
from hlprims.problems.winograd import unsupported_reason


def checked(algorithm: str) -> str:
    return one_of("algorithm", algorithm, ("auto", "direct", "winograd"))


def choose(graph: Graph, algorithm: str) -> None:
    exact = before_jumps(graph)
    for value, node in graph.nodes():
        if not isinstance(op := node.op, Convolution):
            continue
        weights = node.inputs[1]
        chosen = for_window(algorithm, weights.shape[2:], op.stride, op.dilation, op.groups)
        if weights.dtype in BYTES:
            # Its sums are exact by either algorithm, but not every layer has a Winograd tile.
            chosen = "auto" if algorithm != "direct" else algorithm
        elif chosen == "auto" and (value in exact or is_jump(node)):
            chosen = "direct"
        elif weights.data is not None:
            chosen = for_weights(chosen, weights.data)
        node.op = replace(op, algorithm=chosen)


def for_weights(algorithm: str, w: NDArray[Any]) -> str:
    """Weights of one sign promise a result of one sign, which Winograd's rounding would break."""
    # A trained layer shows both signs in its first few weights.
    for values in (w.flat[:64], w) if algorithm == "auto" and w.size else ():
        if np.min(values) < 0 < np.max(values):
            return algorithm
    return "direct" if algorithm == "auto" else algorithm


def for_window(
    algorithm: str, kernel: Sequence[int], stride: Any, dilation: Any, groups: int
) -> str:
    """In a model, "winograd" applies to the layers that it can compute."""
    if algorithm != "winograd":
        return algorithm
    axes = windows.from_arguments([2] * len(kernel), kernel, stride, "same", dilation)
    return (
        "direct"
        if unsupported_reason(Conv(groups, groups, axes, groups).canonical())
        else algorithm
    )
