"""All the steps of a narrow LSTM or GRU, where a kernel for each would cost more than its work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor

GATES = {"lstm": 4, "gru": 3}
MAX_WIDTH = 64
"""A step's products are written out term by term."""
FEW_WEIGHTS = 8 << 10
"""Each step of each sequence reads them all. Beyond L1, or for a batch, GEMM is as fast."""


@dataclass(frozen=True)
class Recurrence(Problem):
    """The states after each step, from each step's `shares` of the input, with their biases.

    The gates are in ONNX's order. An LSTM has the states h and c. A GRU has h, and resets after its
    product and that one's `bias`, as PyTorch's does.
    """

    cell: str
    steps: int
    width: int
    is_reversed: bool = False

    def __post_init__(self) -> None:
        one_of("cell", self.cell, GATES)
        if not 0 < self.width <= MAX_WIDTH:
            raise ValueError(f"the width must be from 1 to {MAX_WIDTH}, not {self.width}")
        self.check_sizes()

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def states(self) -> int:
        return 2 if self.cell == "lstm" else 1

    def _inputs(self) -> tuple[Tensor, ...]:
        sums = self.gates * self.width
        h = Tensor("h", (self.batch, self.width), labels=("mb", "c"))
        return (
            Tensor("shares", (self.steps, self.batch, sums), labels=("t", "mb", "sum")),
            Tensor("r", (self.width, sums)),
            h,
            replace(h, name="c") if self.cell == "lstm" else Tensor("bias", (self.width,)),
        )

    def _outputs(self) -> tuple[Tensor, ...]:
        shape = (self.states, self.steps, self.batch, self.width)
        return (Tensor("y", shape, labels=("state", "t", "mb", "c")),)

    def __str__(self) -> str:
        return (
            f"{self.steps}x{self.batch}x{self.width} {self.cell}" + " reversed" * self.is_reversed
        )

    @property
    def flops(self) -> int:
        return 2 * self.steps * self.batch * self.gates * self.width**2

    def resized(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, batch=sizes.get("mb", self.batch), steps=sizes.get("t", self.steps))

    def with_dynamic_sizes(self) -> Self:
        return replace(self, dynamic=("mb", "t"))

    def _typical(self, label: str) -> int:
        return 1 if label == "mb" else 64
