"""The layout that eager PyTorch gives a result, which the code after it may rely on."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from hlprims.graph.layouts import Order, channels_last, plain


def suggested(x: Tensor) -> Order:
    """Return the layout that pooling keeps. One spatial axis is pooled as two."""
    return _order(suggest_memory_format(x.unsqueeze(2) if x.ndim == 3 else x), x.ndim)


def of_conv(
    x: Tensor,
    w: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,
) -> Order:
    """It depends on the kernel that PyTorch would have chosen."""
    rank, extra = x.ndim, output_padding or [0] * len(stride)
    if x.is_contiguous() and w.is_contiguous() and 1 not in (x.stride(1), w.stride(1)):
        return plain(rank)
    try:
        window = (stride, padding, dilation, output_padding is not None, extra)
        kernel = torch._C._select_conv_backend(x, w, None, *window, groups)
    except RuntimeError:  # Our own check of the shapes will say what is wrong.
        return plain(rank)
    if rank == 3:
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    return _order(torch._C._conv_determine_backend_memory_format(x, w, kernel), rank)


def _order(memory_format: torch.memory_format, rank: int) -> Order:
    return plain(rank) if memory_format == torch.contiguous_format else channels_last(rank)
