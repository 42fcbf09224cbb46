"""Matrix products."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hlprims.problems import dims, guards, scalar, types
from hlprims.problems import post as posts
from hlprims.problems.checks import MAX_RANK, real, whole
from hlprims.problems.problem import LONG_SUM, Problem
from hlprims.problems.tensor import Tensor

RESULT_TYPES = {"float32": "float32", "float64": "float64", "int16": "int32"}
"""Those of a product of blocks."""
DTYPES = (*RESULT_TYPES, "bfloat16", *types.BYTES)
TYPICAL_SIZES = (1, 2, 4, 8, 12, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
"""A dynamic size is planned for as the next of these, so that near sizes share a kernel."""
TYPICAL_LAYER_ROWS = 256
"""A fully connected layer has one kernel, whatever the rows of the example that it was shown."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Gemm(Problem):
    """y = post(alpha a b + beta c). In canonical form all are stacks of matrices of one rank."""

    a: Tensor
    b: Tensor
    y: Tensor
    c: Tensor | None = None
    alpha: float = 1
    beta: float = 0
    post: scalar.Expression = ()
    constant_b: bool = False
    """Whether b is packed ahead of the calls."""
    block_k: int | None = None
    """Given if this is a product of blocks. Its two batch axes then count those along N and M."""
    precision: str = "float32"

    def __post_init__(self) -> None:
        self.check_sizes()
        posts.check(self.post, self.y)
        types.check_factors(self.a, self.b, self.k)
        for tensor in (self.b, self.c):
            if (
                tensor
                and tensor.label(0).endswith("_mb")
                and tensor.shape[0] not in (1, self.y.shape[0])
            ):
                raise ValueError(
                    f"{tensor.name} has shape {tensor.shape}, which does not broadcast: "
                    f"its first axis must be 1 or {self.y.shape[0]}"
                )

    @classmethod
    def of(cls, a: Tensor, b: Tensor, constant_b: bool = False) -> Self:
        """Return the product of two unlabelled tensors, which are lined up as in `np.matmul`."""
        stack = _stack_shape(a, b)
        if not guards.agree(a.shape[-1:], b.shape[-2:][:1]):
            raise ValueError(
                f"a with shape {a.shape} has {a.shape[-1]} columns, but b with shape {b.shape} "
                f"has {b.shape[-2:][0]} rows"
            )
        # The result's first axis is the batch: that of the stack, or else the rows.
        rows = ("m" if stack else "mb",) * (len(a.shape) > 1)
        columns = ("n",) * (len(b.shape) > 1)
        a_leads = len(a.shape) - 2 == len(stack) and a.shape[:-2][:1] == stack[:1]

        def labels(shape: Shape, first: str) -> tuple[str, ...]:
            spans = len(shape) == len(stack) and shape[:1] == stack[:1]
            places = enumerate(shape, len(stack) - len(shape))
            return tuple(first * spans if not i else _free_label(i, n) for i, n in places)

        a = replace(a, labels=(*labels(a.shape[:-2], "mb"), *rows, "k"))
        b = replace(b, labels=(*labels(b.shape[:-2], "b_mb" if a_leads else "mb"), "k", *columns))
        shape = (*stack, *a.shape[-2:-1], *b.shape[-1:] * len(columns))
        y = Tensor(
            "y", shape, "plain", types.result_type(a), (*labels(stack, "mb"), *rows, *columns)
        )
        types.check_scale_axis(b, len(b.shape) - 1 if columns else None)
        dynamic = tuple(label for label in ("mb", "m", "b_mb") if label in a.labels + b.labels)
        return cls(a, b, y, constant_b=constant_b, dynamic=dynamic)

    def scaled(self, alpha: object, beta: object, c: Tensor | None) -> Self:
        """Return the problem with its factors, and a `c` that broadcasts to the result."""
        alpha, beta = factors(alpha, beta, c is not None, self.y.dtype)
        if c is None:
            return replace(self, alpha=alpha)
        missing = len(self.y.shape) - len(c.shape)
        if not posts.broadcasts((1,) * missing + c.shape, self.y.shape):
            raise ValueError(
                f"c has shape {c.shape}, which does not broadcast to the result's {self.y.shape}"
            )
        labels = [self.y.label(axis) if n != 1 else "" for axis, n in enumerate(c.shape, missing)]
        dynamic = self.dynamic
        if not missing and c.shape[:1] == (1,) and self.y.label(0) == "mb":
            labels[0], dynamic = "c_mb", (*dynamic, "c_mb")
        # The bias of a bfloat16 product may be float32.
        is_wider = (c.dtype, self.y.dtype) == ("float32", "bfloat16")
        c = Tensor("c", c.shape, c.layout, c.dtype if is_wider else self.y.dtype, tuple(labels))
        return replace(self, c=c, alpha=alpha, beta=beta, dynamic=dynamic)

    def with_precision(self, precision: object) -> Self:
        sides = (self.k, self.b.shape[-1] if len(self.b.shape) > 1 else 1)
        name = types.precision_for(self.a, precision, types.PRECISIONS, sides)
        return replace(self, precision=name)

    def with_post(self, post: scalar.Expression) -> Self:
        def relabelled(operand: Tensor) -> Tensor:
            if self.y.label(0) == "mb" or len(operand.shape) < len(self.y.shape):
                return operand
            return replace(operand, labels=("n",) if operand.shape not in ((), (1,)) else ())

        post = tuple(
            replace(op, operand=relabelled(op.operand)) if op.operand else op for op in post
        )
        dynamic = self.dynamic + posts.batch_labels(post)
        return replace(self, y=scalar.finished(post, self.y), post=post, dynamic=dynamic)

    def _inputs(self) -> tuple[Tensor, ...]:
        addend = []
        if self.c:
            c, y = self.c, self.y
            alike = (c.shape, c.digits, c.dtype) == (y.shape, y.digits, y.dtype)
            addend = [replace(self.c, in_place=alike)]
        return (self.a, self.b, *addend, *posts.operands(self.post, self.y))

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.y,)

    def __str__(self) -> str:
        shapes = ":".join("x".join(map(str, tensor.shape)) for tensor in (self.a, self.b))
        turned = [t.name for t in (self.a, self.b, self.y) if dense_axis(t) == -2]
        words = [shapes, *(types.words(self.a, self.b, self.rounded_to) or ["float32"])]
        words += [f"{name}.T" for name in turned]
        words += ["constant b"] * self.constant_b + factor_words(self.alpha, self.beta)
        return " ".join([*words, *map(str, self.post)])

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return self.a, self.b

    @property
    def rounded_to(self) -> str:
        return self.precision * (self.precision != "float32")

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y.shape) * self.k

    def _sums_are_long(self) -> bool:
        is_float = self.a.dtype in types.FLOATS and not self.rounded_to
        return is_float and ("k" in self.dynamic or self.k > LONG_SUM)

    @property
    def empty(self) -> bool:
        # A sum of no terms still leaves beta c and the post-ops.
        return 0 in self.y.shape

    def resized(self, sizes: Mapping[str, int]) -> Self:
        a, b, y = (tensor.resized(sizes) for tensor in (self.a, self.b, self.y))
        c = self.c and self.c.resized(sizes)
        return replace(self, a=a, b=b, y=y, c=c, post=posts.resized(self.post, sizes))

    def with_dynamic_sizes(self) -> Self:
        more: list[str] = [
            label for label in ("n", "k") if label in self.b.labels and not self.constant_b
        ]
        more += (label for label in self.y.labels if label.startswith("stack"))
        return replace(self, dynamic=tuple(dict.fromkeys([*self.dynamic, *more])))

    def _typical(self, label: str) -> int:
        tensor = self.a if label == "k" else self.y
        if label not in tensor.labels:
            return 1
        if self.constant_b:
            return TYPICAL_LAYER_ROWS if label == self.y.labels[-2] else 1
        size = tensor.shape[tensor.labels.index(label)]
        return next((n for n in TYPICAL_SIZES if n >= size), TYPICAL_SIZES[-1])

    @property
    def row_axis(self) -> int | None:
        return -2 if dense_axis(self.a) == dense_axis(self.y) == -1 else None

    def canonical(self) -> Self:
        problem = self._folded() if self._folds() else self
        a, b, rank = problem.a, problem.b, len(problem.y.shape)
        no_rows, no_columns = len(a.shape) == 1, len(b.shape) == 1
        full = rank + no_rows + no_columns

        def like_result(tensor: Tensor) -> Tensor:
            tensor = tensor.with_rank(rank)
            tensor = tensor.with_axis(rank) if no_columns else tensor
            return tensor.with_axis(full - 2) if no_rows else tensor

        return replace(
            problem,
            a=a.with_rank(full),
            b=(b.with_axis(1) if no_columns else b).with_rank(full),
            y=like_result(problem.y),
            c=problem.c and like_result(problem.c),
            post=posts.reshaped(problem.post, rank, like_result),
        )

    def _folds(self) -> bool:
        """Whether the stack is one tall matrix times b, at every size that it may be given."""
        others = [op.operand for op in self.post if op.name != "prelu"] + [self.c]
        return (
            len(self.a.shape) > 2 == len(self.b.shape)
            and self.a.layout == self.y.layout == "plain"
            and all(len(tensor.shape) < 2 for tensor in others if tensor)
            and all(op.name != "prelu" for op in self.post)
        )

    def _folded(self) -> Self:
        def tall(tensor: Tensor) -> Tensor:
            shape = (math.prod(tensor.shape[:-1]), tensor.shape[-1])
            return replace(tensor, shape=shape, labels=("mb", tensor.labels[-1]))

        dynamic = tuple(k for k in self.dynamic if k != "m" and not k.startswith("stack"))
        return replace(self, a=tall(self.a), y=tall(self.y), dynamic=dynamic)


def _free_label(axis: int, size: int) -> str:
    """A stack's later axes are compiled in, unless a model's sizes are in them."""
    return f"stack{axis}" * isinstance(size, dims.Dim)


def parse_shapes(text: str) -> tuple[Shape, Shape]:
    if not re.fullmatch(r"[0-9]+(x[0-9]+)*:[0-9]+(x[0-9]+)*_*", text):
        raise ValueError("expected MxK:KxN, such as 128x768:768x3072")
    a, b = (
        tuple(whole("a size", int(size), 0) for size in side.split("x"))
        for side in text.rstrip("_").split(":")
    )
    return a, b


def factors(alpha: object, beta: object, has_c: bool, dtype: str) -> tuple[float, float]:
    """Return alpha and beta, checked, and rounded as the kernel will see them."""
    numbers, dtype = [], "float32" if dtype == "bfloat16" else dtype
    for name, value in (("alpha", alpha), ("beta", beta)):
        number = real(name, value)
        if dtype == "int32":
            if not (number.is_integer() and -(2**31) <= number < 2**31):
                raise ValueError(
                    f"with integers, {name} must be a whole 32-bit number, not {value}"
                )
        else:
            with np.errstate(over="ignore"):
                number = float(np.dtype(dtype).type(number))
            if not math.isfinite(number):
                raise ValueError(f"{name} must be finite in {dtype}, not {value}")
        numbers.append(number)
    if numbers[1] and not has_c:
        raise ValueError(
            f"beta={beta} needs a c to scale; to add to an array, pass it as c and out"
        )
    return numbers[0], numbers[1]


def factor_words(alpha: float, beta: float) -> list[str]:
    return [f"alpha={alpha:g}"] * (alpha != 1) + [f"beta={beta:g}"] * (beta != 0)


def dense_axis(tensor: Tensor, dynamic: tuple[str, ...] = ()) -> int:
    """Return the axis along which neighbours in memory lie, counted from the end."""
    long = (
        d.axis
        for d in tensor.digits[::-1]
        if tensor.shape[d.axis] != 1 or tensor.label(d.axis) in dynamic
    )
    return next(long, len(tensor.shape) - 1) - len(tensor.shape)


def _stack_shape(a: Tensor, b: Tensor) -> Shape:
    for tensor in (a, b):
        if not 1 <= len(tensor.shape) <= MAX_RANK:
            raise ValueError(
                f"{tensor.name} must have 1 to {MAX_RANK} axes, but has shape {tensor.shape}"
            )
    try:
        return guards.broadcast(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the leading axes of a {a.shape} and b {b.shape} do not broadcast"
        ) from None
