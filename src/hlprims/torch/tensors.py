"""Tensors as arrays, without a copy, and the two layouts that both sides know.

A layout is an order of axes, from the slowest in memory to the fastest.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import torch
from numpy.typing import NDArray
from torch import Tensor

Order = tuple[int, ...]


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def order_of(*maps: Tensor) -> Order:
    """Return the layout for a result. As in PyTorch, it is channels-last if any operand is."""
    last = any(t.stride(1) == 1 and not t.is_contiguous() for t in maps)
    return channels_last(maps[0].ndim) if last else plain(maps[0].ndim)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def arranged(tensor: Tensor, order: Order) -> Tensor:
    """Return the tensor if it is dense in this layout, and else a copy that is."""
    if order == plain(len(order)):
        return tensor.contiguous()
    stored = tensor.permute(order)
    return tensor if stored.is_contiguous() else stored.contiguous().permute(inverse(order))


def empty(shape: Sequence[int], order: Order, like: Tensor, dtype: torch.dtype = None) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)


def array_of(tensor: Tensor) -> NDArray[Any]:
    array: NDArray[Any]
    if tensor.dtype == torch.bfloat16:
        array = tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    else:
        array = tensor.numpy(force=tensor.requires_grad or tensor.is_neg())
    return array
