"""Chooses the order in memory of each result's axes, by the copies that it would save."""

from collections import Counter
from collections.abc import Mapping, Sequence

from hlprims.engine.views import View
from hlprims.graph.ir import Value
from hlprims.graph.kinds import kernels
from hlprims.graph.kinds.memory import Concat, Transpose
from hlprims.problems import dims

Order = tuple[int, ...]

FEW_CHANNELS = 4
"""A convolution reads an input with no more than these as it lies, since a copy would cost more."""
TURNED_READ = 0.5
"""What a kernel that must transpose an input on the way pays, as a share of a separate copy."""
WINDOWS = (kernels.Convolution, kernels.Pool, kernels.Resize)
ON_MAPS = (*WINDOWS, kernels.Roi)
"""These know only the named layouts, and are fastest on channels-last."""
_KEEP_LAYOUT = (kernels.Softmax, kernels.LayerNorm, kernels.GroupNorm)
_FREE = (kernels.Elementwise, kernels.Broadcast, Concat, *_KEEP_LAYOUT)
_BY_ROWS = (kernels.Gemm, kernels.LowBitGemm, kernels.Attention, kernels.LayerNorm)


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def has_many_channels(maps: Value) -> bool:
    return dims.generic(maps.shape[1]) > FEW_CHANNELS


class Layouts:
    def __init__(
        self, readers: Mapping[Value, Sequence[Value | None]], outputs: Mapping[Value, Order | None]
    ):
        self._readers, self._outputs = readers, outputs

    def choose(self, value: Value, sources: Sequence[View]) -> Order | None:
        """Return the order for a result, or None to leave that to its primitive."""
        if isinstance(op := value.op, kernels.Convolution | kernels.Roi):
            return channels_last(value.ndim)
        if isinstance(op, ON_MAPS):
            return channels_last(value.ndim) if sources and sources[0].order[-1] == 1 else None
        if not isinstance(op, _FREE):
            return None
        is_joined = isinstance(op, Concat)
        given = Counter(view.order for view in sources if is_joined or view.shape == value.shape)
        wishes = [] if isinstance(op, _KEEP_LAYOUT) else self._wishes(value)

        def significant(order: Order) -> list[int]:
            return [axis for axis in order if value.shape[axis] != 1]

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
            elif isinstance(op := reader.op, Transpose):
                wishes += [tuple(op.axes[axis] for axis in wish) for wish in self._wishes(reader)]
            elif reader.node and reader.node.inputs[0] is value:
                if isinstance(op, ON_MAPS) and has_many_channels(value):
                    wishes.append(channels_last(value.ndim))
                elif isinstance(op, _BY_ROWS):
                    wishes.append(plain(value.ndim))
        return list(dict.fromkeys(wishes))
