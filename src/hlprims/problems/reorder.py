"""A change of storage: reorders of data, and the packing of weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems import activations, types
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Layout, Tensor, round_up
from hlprims.problems.window import TYPICAL_OUTPUTS


@dataclass(frozen=True)
class Copy(Problem):
    source: Tensor
    layout: Layout
    dtype: str | None = None
    """Another type for the result, if weights are multiplied in one."""
    terms: int | None = None
    """The axis along which weights are summed, if further packs follow the whole packs of a row."""
    has_totals: bool = False
    """Whether the first of those is the sum of the row's bytes. Any scale comes after that."""

    def __post_init__(self) -> None:
        self.check_sizes()

    @property
    def has_scales(self) -> bool:
        """Whether floats are rounded to integers, with a scale for each row."""
        return self.terms is not None and self.source.dtype == "float32"

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    def _outputs(self) -> tuple[Tensor, ...]:
        shape, dtype = list(self.source.shape), self.dtype or self.source.dtype
        if self.terms is not None:
            pack, more = types.FACTORS[dtype].pack, self.has_totals + self.has_scales
            shape[self.terms] = round_up(shape[self.terms], pack) + more * pack
        result = replace(self.source, name="y", shape=tuple(shape), layout=self.layout, dtype=dtype)
        return (types.kept(result, self.source),)

    def __str__(self) -> str:
        layouts = (x if isinstance(x, str) else "packed" for x in (self.source.layout, self.layout))
        return f"{'x'.join(map(str, self.source.shape))} {self.source.dtype} {' to '.join(layouts)}"

    def resized(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, source=self.source.resized(sizes))

    def with_dynamic_sizes(self) -> Self:
        sizes = ("id", "ih", "iw")[5 - len(self.source.shape) :]
        source = replace(self.source, labels=self.source.labels[:2] + sizes)
        return replace(self, source=source, dynamic=self.dynamic + sizes)

    def _typical(self, label: str) -> int:
        return TYPICAL_OUTPUTS**2 if label == "iw" else 1

    def canonical(self) -> Self:
        if not (isinstance(self.layout, str) and isinstance(self.source.layout, str)):
            return self
        # No named layout reorders the image, and moving a number needs only its width.
        bits = f"uint{8 * self.source.numpy_dtype.itemsize}"
        source = replace(activations.flattened(self.source), dtype=bits, quantization=None)
        sizes = set(self.source.labels[2:]).intersection(self.dynamic)
        dynamic = [label for label in self.dynamic if label not in sizes]
        return replace(self, source=source, dynamic=(*dynamic, *source.labels[4:] * bool(sizes)))
