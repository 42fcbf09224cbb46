"""From floats to bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems import types
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor, TooLargeError

LABELS = ("outer", "c", "inner")
"""The axes of the canonical form, whose scales may vary along the middle one."""


@dataclass(frozen=True)
class Quantize(Problem):
    source: Tensor
    dtype: str
    axis: int | None = None
    finds_range: bool = False
    """Whether the scale and the zero point are outputs, and not inputs."""

    def __post_init__(self) -> None:
        self.check_sizes()
        if math.prod(self.source.shape) > MAX_EXTENT:
            raise TooLargeError(
                f"x has shape {self.source.shape}, which is over {MAX_EXTENT} elements"
            )

    @classmethod
    def of(cls, source: Tensor, dtype: str, axis: int | None, finds_range: bool) -> Self:
        if source.layout in CHANNEL_BLOCKS and axis not in (None, 1):
            source = replace(source, layout="plain")
        labels = ("mb" if axis != 0 else "", *(f"size{a}" for a in range(1, len(source.shape))))
        source = replace(source, labels=labels[: len(source.shape)])
        return cls(source, dtype, axis, finds_range, dynamic=("mb",) * ("mb" in source.labels))

    @property
    def result(self) -> Tensor:
        return types.quantized(replace(self.source, name="y", dtype=self.dtype), self.axis)

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.source, *self.result.parameters * (not self.finds_range))

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.result, *self.result.parameters * self.finds_range)

    def __str__(self) -> str:
        source, along = self.source, f" along axis {self.axis}" * (self.axis is not None)
        shape, found = "x".join(map(str, source.shape)), " by its range" * self.finds_range
        return f"{shape} {source.layout} {source.dtype} to {self.dtype}{along}{found}"

    def resized(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, source=self.source.resized(sizes))

    def with_dynamic_sizes(self) -> Self:
        fixed = (self.axis, 1 if self.source.layout in CHANNEL_BLOCKS else None)
        labels = tuple(label for a, label in enumerate(self.source.labels) if a not in fixed)
        return replace(self, dynamic=labels)

    def _typical(self, label: str) -> int:
        return {"c": 64, "inner": 4096}.get(label, 1)

    def canonical(self) -> Self:
        """Join the axes that lie outside the scales' in memory, and those that lie inside."""
        if self.source.labels == LABELS:
            return self
        groups, is_blocked = self._groups(), self.source.layout in CHANNEL_BLOCKS
        shape = tuple(math.prod(self.source.shape[axis] for axis in group) for group in groups)
        is_last = bool(groups[1]) and not groups[2]
        layout = self.source.layout if is_blocked else "channels_last" if is_last else "plain"
        dynamic = (label for label, group in zip(LABELS, groups, strict=True) if group)
        return replace(
            self,
            source=Tensor("x", shape, layout, self.source.dtype, LABELS),
            axis=None if self.axis is None else 1,
            dynamic=tuple(label for label in dynamic if not (is_blocked and label == "c")),
        )

    def _groups(self) -> tuple[list[int], list[int], list[int]]:
        order = list(dict.fromkeys(digit.axis for digit in self.source.digits))
        middle = 1 if self.source.layout in CHANNEL_BLOCKS else self.axis
        if middle is None:
            return [], [], order
        return order[: order.index(middle)], [middle], order[order.index(middle) + 1 :]
