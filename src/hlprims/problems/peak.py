"""Arithmetic with no memory traffic, which measures what a core can do."""

from dataclasses import dataclass

from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor


@dataclass(frozen=True)
class Peak(Problem):
    """`steps` multiply-adds on each of `width` numbers."""

    width: int
    steps: int
    dtype: str = "float32"

    def _inputs(self) -> tuple[Tensor, ...]:
        return (Tensor("x", (self.width,), dtype=self.dtype),)

    def _outputs(self) -> tuple[Tensor, ...]:
        return (Tensor("y", (self.width,), dtype=self.dtype),)

    def __str__(self) -> str:
        return f"{self.width}x{self.steps} {self.dtype}"

    @property
    def flops(self) -> int:
        return 2 * self.width * self.steps
