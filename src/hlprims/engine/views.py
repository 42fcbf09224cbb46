"""An array without its memory: all that a primitive looks at to pose its problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hlprims.problems import dims
from hlprims.problems.tensor import Tensor


@dataclass(frozen=True)
class View:
    """Its attributes are those of NumPy's arrays, and its sizes may be expressions."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0
    """The bytes before it in its block."""

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: Any, order: Sequence[int] | None = None) -> Self:
        """`order` has the axes from the slowest to the fastest."""
        strides, span = [0] * len(shape), np.dtype(dtype).itemsize
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], span = span, span * shape[axis]
        return cls(tuple(shape), tuple(strides), np.dtype(dtype))

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(*tensor.geometry, tensor.numpy_dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """An axis of one element counts as lying where one of the usual layouts would have it."""
        axes = range(self.ndim)
        long = sorted(
            (a for a in axes if self.shape[a] != 1), key=lambda a: -dims.generic(self.strides[a])
        )
        for order in (tuple(axes), (0, *axes[2:], 1)):
            if [axis for axis in order if axis in long] == long:
                return order
        return (*(axis for axis in axes if axis not in long), *long)

    def lies_like(self, other: "View") -> bool:
        axes = zip(self.shape, self.strides, other.strides, strict=False)
        return self.shape == other.shape and all(n == 1 or a == b for n, a, b in axes)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        return self.lies_like(View.dense(self.shape, self.dtype, order))

    def transposed(self, axes: Sequence[int]) -> Self:
        shape, strides = (
            tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.strides)
        )
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """Return None if that takes a copy. The shape has as many elements."""
        if self.is_dense():
            return replace(self.dense(shape, self.dtype), offset=self.offset)
        # Each run of axes with no gap between them can be divided up anew.
        runs: list[tuple[int, int]] = []
        for size, stride in (
            pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1
        ):
            is_joined = bool(runs) and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if is_joined else size, stride))
        strides, length, taken, stride = [], 1, 1, self.itemsize
        for size in reversed(shape):
            if taken == length and size != 1 and runs:
                (length, stride), taken = runs.pop(), 1
            strides.append(stride * taken)
            taken *= size
        is_whole = taken == length and not runs
        return replace(self, shape=tuple(shape), strides=tuple(strides[::-1])) if is_whole else None
