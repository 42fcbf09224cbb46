"""Items along an axis by their indices, such as the rows of an embedding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor

INDEX_TYPES = ("int64", "int32")


@dataclass(frozen=True)
class Take(Problem):
    """y[o, i, k] = x[o, indices[i], k]. A negative index counts from the end."""

    items: int
    inner: int
    count: int
    dtype: str = "float32"
    index_type: str = "int64"

    def __post_init__(self) -> None:
        one_of("the type of the indices", self.index_type, INDEX_TYPES)
        # At run time the kernel finds every index out of range, and there may be none.
        if "items" not in self.dynamic and self.items == 0:
            raise ValueError("there are no items to take")
        self.check_sizes()

    def _inputs(self) -> tuple[Tensor, ...]:
        x = Tensor(
            "x", (self.batch, self.items, self.inner), "plain", self.dtype, ("mb", "items", "inner")
        )
        return x, Tensor("indices", (self.count,), "plain", self.index_type, ("count",))

    def _outputs(self) -> tuple[Tensor, ...]:
        shape = (self.batch, self.count, self.inner)
        return (Tensor("y", shape, "plain", self.dtype, ("mb", "count", "inner")),)

    def __str__(self) -> str:
        return f"{self.batch}x{self.items}x{self.inner}:{self.count} {self.dtype} {self.index_type}"

    def resized(self, sizes: Mapping[str, int]) -> Self:
        own: dict[str, Any] = {
            name: sizes.get(name, getattr(self, name)) for name in ("items", "inner", "count")
        }
        return replace(self, batch=sizes.get("mb", self.batch), **own)

    def with_dynamic_sizes(self) -> Self:
        # Single elements are gathered, and longer items are copied.
        return replace(
            self, dynamic=("mb", "items", "count", *["inner"] * (self.inner not in (0, 1)))
        )

    def _typical(self, label: str) -> int:
        return 1 if label == "mb" else 256
