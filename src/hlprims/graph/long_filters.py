"""Cuts the long and the dilated filters of recordings into short ones, which Winograd can take.

A filter is the sum of its runs of taps, each on the signal from that tap on. With a dilation of d,
the signal is folded into rows of d samples, and the taps are then neighbours in a column.
"""

import numpy as np

from hlprims.graph import ops
from hlprims.graph.algorithms import for_weights
from hlprims.graph.ir import Graph, Value, name_nodes
from hlprims.graph.jumps import before_jumps
from hlprims.graph.kinds.kernels import Conv
from hlprims.graph.kinds.memory import Slice
from hlprims.problems import dims
from hlprims.problems import window as windows
from hlprims.problems.tensor import ceil_div
from hlprims.problems.window import Axis
from hlprims.problems.winograd import MAX_KERNEL

MIN_CHANNELS = 128
"""With fewer, the transforms and the further passes through memory take what the products save."""
MIN_ROWS = 128
"""A shorter signal waits for its weights, which Winograd makes larger."""


def shorten(graph: Graph) -> None:
    exact = before_jumps(graph)
    for value, node in graph.nodes():
        if not isinstance(op := node.op, Conv) or value.ndim != 3 or node.chain or value in exact:
            continue
        x, w, *bias = node.inputs
        if w.data is None or w.dtype != "float32" or op.groups > 1:
            continue
        (axis,) = windows.from_arguments(
            x.shape[2:], w.shape[2:], op.stride, op.padding, op.dilation
        )
        is_suited = min(w.shape[:2]) >= MIN_CHANNELS and for_weights("auto", w.data) == "auto"
        if is_suited and _is_worth_it(axis):
            made = _in_runs(x, w, bias, axis)
            name_nodes([made], *node.origins)
            value.become(made)


def _is_worth_it(axis: Axis) -> bool:
    is_long = not dims.are_fixed([axis.out]) or axis.out >= MIN_ROWS * axis.dilation
    is_beyond = axis.kernel > (MAX_KERNEL if axis.dilation == 1 else 2)
    return axis.stride == 1 and is_long and is_beyond


def _in_runs(x: Value, w: Value, bias: list[Value], axis: Axis) -> Value:
    width, rows = axis.dilation, ceil_div(axis.out, axis.dilation)
    row, padded_rows = (width,) * (width > 1), rows + axis.kernel - 1
    after = padded_rows * width - axis.size - axis.before
    padded = ops.filled(x, [(0, 0), (0, 0), (axis.before, after)], 0)
    folded, total = ops.reshape(padded, (*x.shape[:2], padded_rows, *row)), None
    for run in np.array_split(range(axis.kernel), ceil_div(axis.kernel, MAX_KERNEL)):
        first, count = int(run[0]), len(run)
        taps = ops.unsqueeze(ops.cut(w, 2, slice(first, first + count)), [3] * len(row))
        signal = ops.apply(Slice(2, first, rows + count - 1), folded)
        part = ops.apply(Conv(), signal, taps, *([] if total else bias))
        total = ops.binary("add", part, total) if total else part
    assert total
    y = ops.reshape(total, (*total.shape[:2], rows * width))
    return ops.apply(Slice(2, 0, axis.out), y) if row else y
