"""The sum, mean, maximum or minimum over some axes."""

from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems.checks import one_of
from hlprims.problems.strided import Strided
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor, ordered

KINDS = ("sum", "mean", "max", "min")


@dataclass(frozen=True)
class Reduce(Strided):
    kind: str = "sum"

    @classmethod
    def of(cls, x: Tensor, kind: str, axes: tuple[int, ...], keepdims: bool) -> Self:
        """The axes that are left keep their order in memory."""
        left = [axis for axis in range(len(x.shape)) if keepdims or axis not in axes]
        shape = tuple(1 if axis in axes else x.shape[axis] for axis in left)
        layout = ordered([left.index(axis) for axis in x.order if axis in left])
        if x.layout in CHANNEL_BLOCKS and keepdims and 1 not in axes:
            layout = x.layout
        y = replace(x, name="y", shape=shape, layout=layout)
        return cls(x, y, axes, kind=one_of("kind", kind, KINDS))

    def _words(self) -> list[str]:
        return [self.kind, *["keepdims"] * (len(self.y.shape) == len(self.x.shape))]

    @property
    def _keeps_shape(self) -> bool:
        return False

    def _places(self, tensor: Tensor) -> tuple[int, ...]:
        is_whole = len(tensor.shape) == len(self.x.shape)
        return tuple(a for a in range(len(self.x.shape)) if is_whole or a not in self.axes)
