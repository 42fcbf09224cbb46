"""Functions with the names and arguments of `torch.nn.functional`, and with autograd.

They take float32 or bfloat16 tensors on the CPU, and follow `torch.autocast` to bfloat16. A result
has the strides that PyTorch would give it. Under `torch.func`, forward-mode differentiation and
tracing, PyTorch's own function runs.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hlprims.graph import algorithms, layouts
from hlprims.torch import ops, tensors

__all__ = [
    *("avg_pool1d", "avg_pool2d", "avg_pool3d", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "roi_pool"),
]

PerAxis = int | Sequence[int]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `input @ weight.T + bias`, for an input with any leading axes."""
    if not tensors.are_memory(input, weight, bias):
        return torch.nn.functional.linear(input, weight, bias)
    input, weight, bias = _factors(input, weight, bias)
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"input (*, I) and weight (O, I) do not fit: {tuple(input.shape)} and "
            f"{tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({len(weight)},), not {tuple(bias.shape)}")
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return ops.linear(rows, weight, bias).view(*input.shape[:-1], weight.shape[0])


def roi_pool(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    *,
    method: str = "max",
    edges: str = "float",
) -> Tensor:
    """Pool boxes of `input` (N, C, H, W), as `torchvision.ops.roi_pool` does by default.

    `boxes` has rows (image, x1, y1, x2, y2), or is a list with the rows (x1, y1, x2, y2) of each
    image. They get no gradient. `method` and `edges` are those of `hp.roi_pool`.
    """
    _check_types(input=input)
    if tensors.has_tangent(input):
        raise NotImplementedError("roi_pool has no forward-mode derivative")
    if not isinstance(boxes, Tensor):
        numbered = (torch.nn.functional.pad(b, (1, 0), value=i) for i, b in enumerate(boxes))
        boxes = torch.cat(list(numbered))
    if input.ndim != 4 or boxes.ndim != 2:
        raise ValueError(
            f"input and boxes must have shapes (N, C, H, W) and (R, 5), not {tuple(input.shape)} "
            f"and {tuple(boxes.shape)}"
        )
    bins = _per_axis("output_size", output_size, input)
    return ops.roi_pool(input, boxes.detach(), bins, spatial_scale, method, edges)[0]


def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> Tensor:
    input, weight, bias = _conv_factors(input, weight, bias)
    strides, dilations = _per_axis("stride", stride, input), _per_axis("dilation", dilation, input)
    if padding == "same" and max(strides) == 1:
        totals = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilations, strict=True)]
        before, after = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(
            f'padding must be numbers, "valid", or "same" at stride 1, not {padding!r}'
        )
    else:
        before = after = _per_axis("padding", 0 if padding == "valid" else padding, input, least=0)
    window = (strides, before, after, dilations)
    return ops.conv(input, weight, bias, *window, groups, algorithms.checked(algorithm))


def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    algorithm: str = "auto",
) -> Tensor:
    input, weight, bias = _conv_factors(input, weight, bias)
    return ops.conv_transpose(
        *(input, weight, bias, _per_axis("stride", stride, input)),
        _per_axis("padding", padding, input, least=0),
        _per_axis("output_padding", output_padding, input, least=0),
        _per_axis("dilation", dilation, input),
        groups,
        algorithms.checked(algorithm),
    )


def _max_pool(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = _window(input, kernel_size, stride, padding, dilation)
    # The gradient needs only the number of the winning tap, which takes a byte instead of eight.
    compact = not return_indices and math.prod(window[0]) < 256
    if input.ndim == 3 and not (
        return_indices or (input.requires_grad and torch.is_grad_enabled())
    ):
        input = tensors.restrided(input, (0, 1, 2))  # PyTorch has a plain kernel just for this.
    results = ops.max_pool(input, compact, *window, ceil_mode)
    return results if return_indices else results[0]


def _avg_pool(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    divisor = "include_padding" if count_include_pad else "exclude_padding"
    y = ops.avg_pool(input, divisor, *_window(input, kernel_size, stride, padding, 1), ceil_mode)
    # PyTorch has no channels-last kernel for volumes.
    return tensors.restrided(y, layouts.plain(5)) if y.ndim == 5 else y


def _window(
    x: Tensor, kernel: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis
) -> tuple[list[int], ...]:
    _check_types(input=x)
    return (
        _per_axis("kernel_size", kernel, x),
        _per_axis("stride", kernel if stride in (None, (), []) else stride, x),
        _per_axis("padding", padding, x, least=0),
        _per_axis("dilation", dilation, x),
    )


def _per_axis(name: str, value: Any, x: Tensor, least: int = 1) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    values = [operator.index(v) for v in values] * (x.ndim - 2 if len(values) == 1 else 1)
    if len(values) != x.ndim - 2 or min(values) < least:
        raise ValueError(
            f"{name} must be an int of at least {least}, or {x.ndim - 2} of them, not {value!r}"
        )
    return values


def _conv_factors(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Any]:
    if weight.ndim != x.ndim:
        raise ValueError(f"weight must have {x.ndim} axes, but has shape {tuple(weight.shape)}")
    return _factors(x, weight, bias)


def _factors(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Any]:
    """Return the arguments of a product, in the type that autocast asks for."""
    _check_types(input=x, weight=weight, bias=bias)
    if tensors.autocast_type() == torch.bfloat16:
        return [t if t is None else t.bfloat16() for t in (x, weight, bias)]
    if bias is not None and bias.dtype != x.dtype:
        raise TypeError(f"the types are mixed: input is {x.dtype}, but bias is {bias.dtype}")
    return [x, weight, bias]


def _check_types(**named: Tensor | None) -> None:
    for name, tensor in named.items():
        if tensor is not None and not tensors.is_float(tensor):
            raise TypeError(
                f"{name} is {tensor.dtype} on {tensor.device}, but must be torch.float32 or "
                "torch.bfloat16 on the CPU; convert it with .float().cpu()"
            )


def _of_rank(general: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Return the function for so many spatial axes, which also takes an input with no batch."""
    name = f"{general.__name__[1:]}{rank}d"

    @functools.wraps(general)
    def function(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not tensors.are_memory(input, *args, *kwargs.values()):
            theirs = {key: value for key, value in kwargs.items() if key != "algorithm"}
            return getattr(torch.nn.functional, name)(input, *args, **theirs)
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a tensor, not {type(input).__name__}")
        if input.ndim == rank + 2:
            return general(input, *args, **kwargs)
        if input.ndim != rank + 1:
            raise ValueError(
                f"{name} takes an input with {rank + 2} axes, or {rank + 1} without the batch, "
                f"not shape {tuple(input.shape)}"
            )
        result = general(input[None], *args, **kwargs)
        return result[0] if isinstance(result, Tensor) else tuple(part[0] for part in result)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `torch.nn.functional.{name}`."
    return function


conv1d, conv2d, conv3d = (_of_rank(_conv, rank) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    _of_rank(_conv_transpose, rank) for rank in (1, 2, 3)
)
max_pool1d, max_pool2d, max_pool3d = (_of_rank(_max_pool, rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_of_rank(_avg_pool, rank) for rank in (1, 2, 3))
