"""Matrix products in LIBXSMM's block storage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems.gemm import RESULT_TYPES, Gemm, factor_words
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Digit, Tensor

_COLUMN_MAJOR = (Digit(0), Digit(1), Digit(3), Digit(2))


@dataclass(frozen=True)
class BlockedGemm(Problem):
    """y = alpha a b + beta c, for A[M/bm][K/bk][bk][bm], B[N/bn][K/bk][bn][bk] and
    C[N/bn][M/bm][bn][bm]."""

    counts: tuple[int, int, int]
    """The blocks along M, N and K."""
    block: tuple[int, int, int]
    """bm, bn and bk."""
    dtype: str = "float32"
    has_c: bool = False
    alpha: float = 1
    beta: float = 0

    def __post_init__(self) -> None:
        if 0 in self.block:
            raise ValueError(f"blocks must not be empty, but bm, bn and bk are {self.block}")
        self.check_sizes()

    @property
    def sizes(self) -> tuple[int, ...]:
        """M, N and K."""
        return tuple(count * size for count, size in zip(self.counts, self.block, strict=True))

    def _inputs(self) -> tuple[Tensor, ...]:
        (m, n, k), (bm, bn, bk) = self.counts, self.block
        a = Tensor("a", (m, k, bk, bm), dtype=self.dtype, labels=("m", "k"))
        b = Tensor("b", (n, k, bn, bk), dtype=self.dtype, labels=("n", "k"))
        return (a, b, *[replace(self.outputs[0], name="c", in_place=True)] * self.has_c)

    def _outputs(self) -> tuple[Tensor, ...]:
        (m, n, _), (bm, bn, _) = self.counts, self.block
        return (Tensor("y", (n, m, bn, bm), dtype=RESULT_TYPES[self.dtype], labels=("n", "m")),)

    def __str__(self) -> str:
        m, n, k = self.sizes
        words = [f"{m}x{k}:{k}x{n}", self.dtype, f"blocks of {'x'.join(map(str, self.block))}"]
        return " ".join(words + factor_words(self.alpha, self.beta))

    @property
    def factors(self) -> tuple[Tensor, ...]:
        return self.inputs[:2]

    @property
    def flops(self) -> int:
        m, n, k = self.sizes
        return 2 * m * n * k

    @property
    def empty(self) -> bool:
        return 0 in self.outputs[0].shape

    def resized(self, sizes: Mapping[str, int]) -> Self:
        m, n, k = (sizes.get(label, old) for label, old in zip("mnk", self.counts, strict=True))
        return replace(self, counts=(m, n, k))

    def with_dynamic_sizes(self) -> Self:
        return replace(self, dynamic=("m", "n", "k"))

    def canonical(self) -> Gemm:  # type: ignore[override]
        """Return the same bytes as a stack of products: each row of A's blocks is a matrix, each
        column of B's is one, and the two broadcast against each other."""
        (m, n, _), (bm, bn, bk), k = self.counts, self.block, self.sizes[2]
        b_layout = (Digit(0), Digit(1), Digit(2, step=bk), Digit(3), Digit(2, size=bk))
        a = Tensor("a", (1, m, bm, k), _COLUMN_MAJOR, self.dtype, ("", "m", "", "k"))
        b = Tensor("b", (n, 1, k, bn), b_layout, self.dtype, ("n", "", "k", ""))
        y = replace(self.outputs[0], shape=(n, m, bm, bn), layout=_COLUMN_MAJOR)
        c = replace(y, name="c") if self.has_c else None
        dynamic = tuple(label for label in self.dynamic if label != "mb")
        return Gemm(a, b, y, c, self.alpha, self.beta, block_k=bk, dynamic=dynamic)

    def nominal(self) -> Gemm:  # type: ignore[override]
        return self.canonical().nominal()
