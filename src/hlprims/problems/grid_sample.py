"""Maps that are read at any points, between their elements."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.problems.roi import MAX_SIDE
from hlprims.problems.tensor import Tensor, ordered

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
"""The elements that each mode reads along one axis."""
PADDINGS = ("zeros", "border", "reflection")
COORDINATES = ("edges", "corners", "indices")
"""What -1 and 1 stand for: the map's outer edges, or the centres of its corners. Such a point has
its last axis first. Otherwise it is the indices of an element, with fractions."""
DTYPES = ("float32", "float64")


@dataclass(frozen=True)
class GridSample(Problem):
    """y[n, g, c, p] = x[n, g, c] at the point grid[n, g, p], perhaps times mask[n, g, p]."""

    groups: int
    channels: int
    """In a group, which has points of its own."""
    size: tuple[int, ...]
    points: int
    mode: str = "linear"
    padding: str = "zeros"
    coordinates: str = "edges"
    has_mask: bool = False
    layout: str = "plain"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        one_of("mode", self.mode, TAPS)
        one_of("padding", self.padding, PADDINGS)
        one_of("coordinates", self.coordinates, COORDINATES)
        one_of("layout", self.layout, ("plain", "channels_last"))
        one_of("dtype", self.dtype, DTYPES)
        if not (1 <= len(self.size) <= 3 and all(1 <= side <= MAX_SIDE for side in self.size)):
            raise ValueError(f"maps must have 1 to 3 sides of 1 to {MAX_SIDE}, not {self.size}")
        self.check_sizes()

    @property
    def sides(self) -> dict[str, int]:
        return dict(zip(("id", "ih", "iw")[-len(self.size) :], self.size, strict=True))

    def _maps(self, name: str, sides: Mapping[str, int]) -> Tensor:
        shape = (self.batch, self.groups, self.channels, *sides.values())
        layout = "plain" if self.layout == "plain" else ordered([0, *range(3, len(shape)), 1, 2])
        return Tensor(name, shape, layout, self.dtype, ("mb", "", "", *sides))

    def _inputs(self) -> tuple[Tensor, ...]:
        shape, labels = (self.batch, self.groups, self.points), ("mb", "", "points")
        mask = Tensor("mask", shape, "plain", self.dtype, labels)
        grid = replace(mask, name="grid", shape=(*shape, len(self.size)))
        return self._maps("x", self.sides), grid, *[mask] * self.has_mask

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self._maps("y", {"points": self.points}),)

    def __str__(self) -> str:
        sizes = {"mb": self.batch, "g": self.groups, "ic": self.channels, **self.sides}
        text = "".join(f"{key}{size}" for key, size in sizes.items()) + f"ow{self.points}"
        words = self.layout, self.dtype, self.mode, self.padding, self.coordinates
        return " ".join([text, *words, *["mask"] * self.has_mask])

    def resized(self, sizes: Mapping[str, int]) -> Self:
        size = tuple(sizes.get(label, side) for label, side in self.sides.items())
        points = sizes.get("points", self.points)
        return replace(self, size=size, points=points, batch=sizes.get("mb", self.batch))

    def with_dynamic_sizes(self) -> Self:
        return replace(self, dynamic=("mb", *self.sides, "points"))

    def _typical(self, label: str) -> int:
        return {"mb": 1, "points": 1024}.get(label, 32)
