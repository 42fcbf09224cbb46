"""Tensors as arrays, without a copy, and the two layouts that both sides know.

A layout is an order of axes, from the slowest in memory to the fastest.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from hlprims.engine import foreign
from hlprims.graph.layouts import Order, channels_last, plain

_thread = threading.local()


def order_of(*maps: Tensor) -> Order:
    """Return the layout for a result. As in PyTorch, it is channels-last if any operand is."""
    last = any(t.stride(1) == 1 and not t.is_contiguous() for t in maps)
    return channels_last(maps[0].ndim) if last else plain(maps[0].ndim)


def dense_order(tensor: Tensor) -> Order | None:
    """Return the tensor's layout if its strides are exactly those of one of the two."""
    orders = (plain(tensor.ndim), channels_last(tensor.ndim))[: 1 + (tensor.ndim > 2)]
    return next((o for o in orders if tensor.stride() == _strides(tensor.shape, o)), None)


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


def empty_as(shape: Sequence[int], order: Order, dtype: str) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device="cpu")


def restrided(tensor: Tensor, order: Order) -> Tensor:
    """As `arranged`, and the strides of axes of length 1 are those of the layout too."""
    if tensor.stride() == (strides := _strides(tensor.shape, order)):
        return tensor
    return arranged(tensor, order).as_strided(tensor.shape, strides)


def _strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def span(tensor: Tensor) -> int:
    """Return the elements of memory from a tensor's first to its last."""
    steps = ((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return sum(steps) + 1 if tensor.numel() else 0


def duplicate(tensor: Tensor) -> Tensor:
    """Return a copy that lies like this tensor, and shares its memory with no other."""
    offset, size = tensor.storage_offset(), span(tensor)
    memory = tensor.new_empty(offset + size)
    memory[offset:] = tensor.detach().as_strided([size], [1])
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def array_of(tensor: Tensor) -> NDArray[Any]:
    """Unlike `Tensor.numpy`, this leaves the storage free to be resized, as FSDP does."""
    tensor = tensor.resolve_neg()
    dtype = _numpy_type(tensor.dtype)
    return foreign.view(tensor, tensor.data_ptr(), dtype, tensor.shape, tensor.stride())


@contextlib.contextmanager
def left_to_pytorch() -> Iterator[None]:
    """Within this, converted layers and optimised models run PyTorch's own code."""
    _thread.is_left = True
    try:
        yield
    finally:
        _thread.is_left = False


def are_memory(*values: Any) -> bool:
    """Whether kernels can stand in for PyTorch here: nothing traces, transforms or intercepts."""
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return False
    if not torch.compiler.is_dynamo_compiling() and getattr(_thread, "is_left", False):
        return False
    for value in values:
        if isinstance(value, torch.fx.Proxy):
            return False
        if isinstance(value, Tensor) and (is_special(value) or has_tangent(value)):
            return False
    return True


def is_float(tensor: Tensor) -> bool:
    """Whether kernels have the tensor's type and can reach its memory."""
    return tensor.dtype in (torch.float32, torch.bfloat16) and tensor.device.type == "cpu"


def autocast_type() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_special(tensor: Tensor) -> bool:
    is_subclass = type(tensor) not in (Tensor, torch.nn.Parameter)
    intercepts = is_subclass and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return bool(intercepts or tensor.layout != torch.strided or tensor.is_nested)


@functools.cache
def _numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))
