"""Scaled dot-product attention."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hlprims.problems import guards
from hlprims.problems import post as posts
from hlprims.problems.checks import MAX_RANK, real
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor, layout_words, ordered

FEW_QUERIES = 3
TYPICAL_LENGTH = 1024


@dataclass(frozen=True)
class Attention(Problem):
    """y = softmax(scale q k^T + mask) v. In canonical form all have one rank, of at least 3."""

    q: Tensor
    k: Tensor
    v: Tensor
    y: Tensor
    mask: Tensor | None = None
    causal: bool = False
    scale: float = 1

    def __post_init__(self) -> None:
        self.check_sizes()
        if not all((self.q.shape[-1], *self.v.shape[-2:])):
            raise ValueError(
                f"q has shape {self.q.shape} and v {self.v.shape}, but neither the keys nor a "
                "head may have a size of 0"
            )
        scores = (*self.y.shape[:-1], self.k.shape[-2])
        if self.mask and not posts.broadcasts(self.mask.with_rank(len(scores)).shape, scores):
            raise ValueError(
                f"mask has shape {self.mask.shape}, which does not broadcast to the "
                f"scores' {scores}"
            )
        for tensor in (t for t in (self.k, self.v) if t.label(0).endswith("_mb")):
            if tensor.shape[0] not in (1, self.y.shape[0]):
                raise ValueError(
                    f"the batch of {tensor.name} must be 1 or {self.y.shape[0]}, "
                    f"not {tensor.shape[0]}"
                )

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: object
    ) -> Self:
        """The result lies in memory as q does, so the heads of a projection stay together."""
        stack = _stack_shape(q, k, v)
        shape, rank = (*stack, q.shape[-2], v.shape[-1]), len(stack) + 2
        is_by_rows = len(q.shape) == rank and q.order[-1] == rank - 1
        y = Tensor("y", shape, ordered(q.order) if is_by_rows else "plain", q.dtype)
        whole = [
            t.name for t in (q, k, v) if len(t.shape) == rank and t.shape[:-2][:1] == stack[:1]
        ]
        # With fewer heads of keys and no other leading axis, there is no batch.
        has_batch = bool(stack) and all(
            t.shape[0] in (1, stack[0]) for t in (k, v) if len(t.shape) == rank
        )

        def labelled(tensor: Tensor, *last: str) -> Tensor:
            labels = ([""] * len(tensor.shape) + list(last))[len(last) :]
            if has_batch and len(tensor.shape) == rank and tensor.shape[0] == stack[0]:
                is_own = stack[0] == 1 and tensor.name not in (whole[0], "y")
                labels[0] = f"{tensor.name}_mb" if is_own else "mb"
            return replace(tensor, labels=tuple(labels))

        if mask:
            rows, columns = (1, 1, *mask.shape)[-2:]
            mask = labelled(
                mask, "l" * (rows not in (0, 1)), "s" * (columns not in (0, 1) or k.shape[-2] == 1)
            )
        q, k, v, y = (labelled(t, name, "") for t, name in zip((q, k, v, y), "lssl", strict=True))
        batches = (t.label(0) for t in (y, k, v, mask) if t and t.label(0).endswith("mb"))
        factor = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else real("scale", scale)
        if not abs(factor) <= np.finfo(np.float32).max:
            raise ValueError(f"scale must be finite in float32, not {scale}")
        return cls(q, k, v, y, mask, causal, factor, dynamic=tuple(dict.fromkeys(batches)))

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.q, self.k, self.v, *filter(None, [self.mask]))

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.y,)

    def __str__(self) -> str:
        shapes = ["x".join(map(str, tensor.shape)) for tensor in self.inputs]
        words = [":".join(shapes[:3]), self.q.dtype]
        words += [
            f"{t.name} {layout_words(t)}"
            for t in (self.q, self.k, self.v, self.y)
            if t.layout != "plain"
        ]
        words += [f"{self.mask.dtype} mask {shapes[3]}"] if self.mask else []
        is_usual = self.scale == 1 / math.sqrt(self.q.shape[-1])
        return " ".join(
            words + ["causal"] * self.causal + [f"scale={self.scale:g}"] * (not is_usual)
        )

    @property
    def queries(self) -> int:
        return self.q.shape[-2]

    @property
    def keys(self) -> int:
        return self.k.shape[-2]

    @property
    def flops(self) -> int:
        steps = min(self.queries, self.keys) if self.causal else 0
        hidden = steps * self.keys - steps * (steps + 1) // 2
        pairs = math.prod(self.y.shape[:-2]) * (self.queries * self.keys - hidden)
        return 2 * pairs * (self.q.shape[-1] + self.v.shape[-1])

    def resized(self, sizes: Mapping[str, int]) -> Self:
        q, k, v, y = (tensor.resized(sizes) for tensor in (self.q, self.k, self.v, self.y))
        return replace(self, q=q, k=k, v=v, y=y, mask=self.mask and self.mask.resized(sizes))

    def with_dynamic_sizes(self) -> Self:
        return replace(self, dynamic=tuple(dict.fromkeys([*self.dynamic, "l", "s"])))

    def _typical(self, label: str) -> int:
        is_few = label == "l" and self.queries <= FEW_QUERIES
        return 1 if is_few or label.endswith("mb") else TYPICAL_LENGTH

    def canonical(self) -> Self:
        rank = max(len(self.y.shape), 3)
        q, k, v, y = (tensor.with_rank(rank) for tensor in (self.q, self.k, self.v, self.y))
        return replace(self, q=q, k=k, v=v, y=y, mask=self.mask and self.mask.with_rank(rank))


def _stack_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    """Return the leading axes of the result. The last of them counts the query's heads."""
    for tensor in (q, k, v):
        if not 2 <= len(tensor.shape) <= MAX_RANK:
            raise ValueError(
                f"{tensor.name} must have shape (..., L, D) with 2 to {MAX_RANK} axes, "
                f"not {tensor.shape}"
            )
    if not guards.agree((q.shape[-1], k.shape[-2]), (k.shape[-1], v.shape[-2])):
        raise ValueError(
            f"q, k and v must have shapes (..., L, D), (..., S, D) and (..., S, E), not {q.shape}, "
            f"{k.shape} and {v.shape}"
        )
    heads, stacks = q.shape[-3:-2], [q.shape[:-2]]
    for tensor in (k, v):
        own = tensor.shape[-3:-2]
        if own and heads and heads != (1,) and own != heads and (not own[0] or heads[0] % own[0]):
            raise ValueError(
                f"the {own[0]} heads of {tensor.name} must divide the query's {heads[0]}"
            )
        stacks.append(tensor.shape[:-3] + (heads if own and heads not in ((), (0,), (1,)) else own))
    try:
        return guards.broadcast(*stacks)
    except ValueError:
        raise ValueError(
            f"the leading axes of q {q.shape}, k {k.shape} and v {v.shape} do not broadcast"
        ) from None
