"""Chooses the order in memory of each result's axes, by the copies that it would save."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.ir import Value

Order = tuple[int, ...]

FEW_CHANNELS = 4
"""A convolution reads an input with no more than these as it lies, since a copy would cost more."""
TURNED_READ = 0.5
"""What a kernel that must transpose an input on the way pays, as a share of a separate copy."""
ON_MAPS = ("conv", "conv_transpose", "max_pool", "avg_pool", "resize", "roi_align")
"""These know only the named layouts, and are fastest on channels-last."""
_KEEP_LAYOUT = ("softmax", "layer_norm", "group_norm")
_FREE = ("elementwise", "pointwise", "copy", "concat", *_KEEP_LAYOUT)
_BY_ROWS = ("gemm", "attention", "layer_norm")


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def order_of(array: NDArray[Any]) -> Order:
    """An axis of one element counts as lying where one of the usual layouts would have it."""
    long = [axis for axis in range(array.ndim) if array.shape[axis] > 1]
    long.sort(key=lambda axis: -array.strides[axis])
    for order in (plain(array.ndim), channels_last(max(array.ndim, 2))):
        if [axis for axis in order if axis in long] == long:
            return order
    return (*(axis for axis in range(array.ndim) if axis not in long), *long)


class Layouts:
    def __init__(
        self, readers: Mapping[Value, Sequence[Value | None]], outputs: Mapping[Value, Order | None]
    ):
        self._readers, self._outputs = readers, outputs

    def choose(self, value: Value, sources: Sequence[NDArray[Any]]) -> Order | None:
        """Return the order for a result, or None to leave that to its primitive."""
        if value.op in ("conv", "conv_transpose", "roi_align"):
            return channels_last(value.ndim)
        if value.op in ON_MAPS:
            return channels_last(value.ndim) if order_of(sources[0])[-1] == 1 else None
        if value.op not in _FREE:
            return None
        is_joined = value.op == "concat"
        given = Counter(
            order_of(array) for array in sources if is_joined or array.shape == value.shape
        )
        wishes = [] if value.op in _KEEP_LAYOUT else self._wishes(value)

        def significant(order: Order) -> list[int]:
            return [axis for axis in order if value.shape[axis] > 1]

        def cost(order: Order) -> float:
            turned = sum(
                n for other, n in given.items() if significant(other) != significant(order)
            )
            return TURNED_READ * turned + sum(
                significant(wish) != significant(order) for wish in wishes
            )

        return min([*given, *wishes, plain(value.ndim)], key=cost)

    def _wishes(self, value: Value) -> list[Order]:
        """Return the orders for whose lack a reader would have the value copied."""
        wishes: list[Order] = []
        for reader in self._readers[value]:
            if reader is None:
                wishes += filter(None, [self._outputs[value]])
            elif reader.node and reader.op == "transpose":
                axes = reader.node.options["axes"]
                wishes += [tuple(np.take(axes, wish).tolist()) for wish in self._wishes(reader)]
            elif reader.node and reader.node.inputs[0] is value:
                if reader.op in ON_MAPS and value.shape[1] > FEW_CHANNELS:
                    wishes.append(channels_last(value.ndim))
                elif reader.op in _BY_ROWS:
                    wishes.append(plain(value.ndim))
        return list(dict.fromkeys(wishes))
