"""Batches of feature maps, `(N, C, *spatial)`, in the three dimensions that kernels see."""

import math
from dataclasses import replace

from hlprims.problems.tensor import Tensor


def check_rank(name: str, shape: tuple[int, ...]) -> None:
    if not 3 <= len(shape) <= 5:
        raise ValueError(
            f"{name} must have shape (N, C, *spatial) with 1 to 3 spatial axes, not {shape}"
        )


def lifted(tensor: Tensor) -> Tensor:
    """Return the same bytes with three spatial axes."""
    missing = 5 - len(tensor.shape)
    labels = tuple(map(tensor.label, range(len(tensor.shape))))
    return replace(
        tensor,
        shape=tensor.shape[:2] + (1,) * missing + tensor.shape[2:],
        labels=labels[:2] + ("",) * missing + labels[2:],
    )


def flattened(tensor: Tensor) -> Tensor:
    """Return the same bytes with each image as one row."""
    shape = (*tensor.shape[:2], 1, 1, math.prod(tensor.shape[2:]))
    # The row takes the label of the last axis: "ow", say, or none if the tensor broadcasts.
    labels = (tensor.label(0), tensor.label(1), "", "", "".join(tensor.labels[2:])[-2:-1] + "w")
    return replace(tensor, shape=shape, labels=labels if any(tensor.labels[2:]) else labels[:2])
