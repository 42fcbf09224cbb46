"""A fully connected layer whose weights are codes of a few bits, with a scale for each block."""

from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems.gemm import TYPICAL_LAYER_ROWS, Gemm, Shape
from hlprims.problems.tensor import Tensor, ceil_div

BITS = (2, 4, 8)
WORD_BITS = 32
LEAST_BLOCK, MAX_BLOCK = 16, 1 << 16
"""A block is whole words of any codes, and its sum of products of bytes fits 32 bits."""
FEW_ROWS = 3
"""Up to so many rows each unpack the codes for themselves. More rows share that work."""


@dataclass(frozen=True)
class LowBitGemm(Gemm):
    """y = post(a b) for matrices, where b = scale (code - zero point) is never stored.

    The input "blocks" has a row of words for each column of b. A block is its codes from the low
    bits up, its scale in float32, and then any zero point in float32. So a product reads one
    stream. Without zero points, the middle code stands for 0.
    """

    bits: int = 4
    block: int = 32
    """The terms along K that share a scale."""
    has_zero_points: bool = False
    rounds_a: bool = False
    """Whether each block of a row of `a` is rounded to int8, with a step of its own."""

    def __post_init__(self) -> None:
        if self.bits not in BITS:
            raise ValueError(f"a weight may have 2, 4 or 8 bits, not {self.bits}")
        if not 0 < self.block <= MAX_BLOCK or self.block % LEAST_BLOCK:
            raise ValueError(
                f"a block must be a multiple of {LEAST_BLOCK} up to {MAX_BLOCK}, not {self.block}"
            )
        if (len(self.a.shape), len(self.b.shape)) != (2, 2) or not self.k:
            raise ValueError(f"expected matrices with terms, not {self.a.shape} and {self.b.shape}")
        super().__post_init__()

    @classmethod
    def of_shapes(
        cls, a: Shape, b: Shape, bits: int, block: int, has_zero_points: bool, rounds_a: bool
    ) -> Self:
        plain = cls.of(Tensor("a", a), Tensor("b", b))
        return replace(
            plain, bits=bits, block=block, has_zero_points=has_zero_points, rounds_a=rounds_a
        )

    @property
    def rows(self) -> int:
        return self.a.shape[0]

    @property
    def blocks(self) -> int:
        return ceil_div(self.k, self.block)

    @property
    def words(self) -> int:
        """Those that hold a block's codes."""
        return self.block * self.bits // WORD_BITS

    @property
    def pitch(self) -> int:
        """All the words of a block."""
        return self.words + 1 + self.has_zero_points

    @property
    def weights(self) -> Tensor:
        return Tensor("blocks", (self.b.shape[1], self.blocks * self.pitch), dtype="uint32")

    def _inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.weights if tensor is self.b else tensor for tensor in super()._inputs())

    def __str__(self) -> str:
        words = [super().__str__().split()[0], f"bits={self.bits} block={self.block}"]
        words += ["zero_points"] * self.has_zero_points + ["round_a"] * self.rounds_a
        return " ".join([*words, *map(str, self.post)])

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        if not self.rounds_a:
            return self.a, self.b
        return replace(self.a, dtype="int8"), replace(self.b, dtype="int8")

    @property
    def row_axis(self) -> None:
        return None

    def with_dynamic_sizes(self) -> Self:
        return self

    def _typical(self, label: str) -> int:
        return TYPICAL_LAYER_ROWS if label == "mb" and self.rows > FEW_ROWS else 1
