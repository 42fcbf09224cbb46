"""Layer norm, RMS norm and group norm."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hlprims.problems import scalar
from hlprims.problems.checks import axis_of, real, whole
from hlprims.problems.dims import Dim
from hlprims.problems.strided import Strided
from hlprims.problems.tensor import Tensor


@dataclass(frozen=True)
class Norm(Strided):
    """y = post((x - mean) / sqrt(variance + eps) weight + bias), by statistics over `axes`."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    rms: bool = False
    """Whether the mean is left in."""
    channel: int | None = None
    """In group norm, the axis along which so many neighbours share their statistics:"""
    group: int = 1

    @classmethod
    def of_layer(cls, x: Tensor, y: Tensor, axis: object, eps: object, rms: bool) -> Self:
        axes = tuple(range(axis_of(axis, len(x.shape)), len(x.shape)))
        return cls(x, y, axes, eps=_checked_eps(eps), rms=rms)

    @classmethod
    def of_groups(cls, x: Tensor, y: Tensor, groups: object, eps: object) -> Self:
        if len(x.shape) < 2 or not x.shape[1]:
            raise ValueError(
                f"x must have shape (N, C, *spatial) with some channels, not {x.shape}"
            )
        if x.shape[1] % (count := whole("groups", groups, 1)):
            raise ValueError(f"groups={count} must divide the {x.shape[1]} channels")
        axes = tuple(range(2, len(x.shape)))
        return cls(x, y, axes, eps=_checked_eps(eps), channel=1, group=x.shape[1] // count)

    @property
    def affine_shape(self) -> tuple[int, ...]:
        """That of the weight and of the bias."""
        return tuple(self.x.shape[a] for a in (self.axes if self.channel is None else [1]))

    def with_affine(
        self, weight: Tensor | None, bias: Tensor | None, post: scalar.Expression
    ) -> Self:
        """Each of the two has the type of the data, or is float32."""

        def checked(tensor: Tensor | None) -> Tensor | None:
            if tensor and tensor.shape != self.affine_shape:
                raise ValueError(
                    f"{tensor.name} must have shape {self.affine_shape}, not {tensor.shape}"
                )
            dtype = self.x.dtype if tensor and tensor.dtype == self.x.dtype else "float32"
            return tensor and Tensor(tensor.name, tensor.shape, dtype=dtype)

        y = scalar.finished(post, self.y)
        return replace(self, y=y, weight=checked(weight), bias=checked(bias), post=post)

    def _inputs(self) -> tuple[Tensor, ...]:
        x, *operands = super()._inputs()
        return (x, *filter(None, (self.weight, self.bias)), *operands)

    def _words(self) -> list[str]:
        words = ["rms"] * self.rms + [f"groups of {self.group}"] * (self.channel is not None)
        words += [f"eps={self.eps:g}"] * (self.eps != 1e-5)
        return words + [tensor.name for tensor in (self.weight, self.bias) if tensor]

    def canonical(self) -> Self:
        if self.is_canonical or self.channel is None:
            return super().canonical()
        return replace(super().canonical(), channel=self._runs().index([self.channel]))

    def _places(self, tensor: Tensor) -> tuple[int, ...]:
        is_by_channel = self.channel is not None and tensor.name in ("weight", "bias")
        return (1,) if is_by_channel else super()._places(tensor)

    def _apart(self) -> set[int]:
        return super()._apart() if self.channel is None else {self.channel}

    def _fixed(self) -> set[int]:
        # A layer norm's width belongs to the model, unless it is an expression.
        widths = (axis for axis in self.axes if not isinstance(self.x.shape[axis], Dim))
        return self._apart() | set(widths if self.channel is None else ())


def _checked_eps(eps: object) -> float:
    number = real("eps", eps)
    if not (math.isfinite(number) and 0 <= number <= np.finfo(np.float32).max):
        raise ValueError(f"eps must be finite in float32 and not negative, not {eps}")
    return number
