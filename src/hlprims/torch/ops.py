"""The primitives as `torch.library` operators, with their gradients.

Each operator is two functions of the same arguments: one makes the empty results, which is all
that tracing needs, and one fills them. Kernels read and write the tensors' own memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import hlprims as hp
from hlprims.graph import algorithms
from hlprims.graph.layouts import channels_last, plain
from hlprims.torch import formats
from hlprims.torch.tensors import arranged, array_of, empty, has_tangent, order_of
from hlprims.torch.threads import torch_threads

Ints = Sequence[int]

_ALGORITHM = 'str algorithm="auto"'
_CONV = f"int[] stride, int[] before, int[] after, int[] dilation, int groups, {_ALGORITHM}"
_POOL = "int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_ROI = "float spatial_scale, str method, str edges"


def _operator(name: str, schema: str, results: Callable[..., Any], fill: Callable[..., Any]) -> Any:
    def arrays(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(array_of(v) if isinstance(v, Tensor) else v for v in values)

    def run(*args: Any) -> Any:
        made = results(*args)
        with torch_threads():
            fill(arrays(made) if isinstance(made, tuple) else array_of(made), *arrays(args))
        return made

    operator = torch.library.custom_op(
        f"hlprims::{name}", run, mutates_args=(), device_types="cpu", schema=schema
    )
    operator.register_fake(results)
    return operator


def _differentiate(operator: Any, gradients: Callable[..., Sequence[Any]], *kept: int) -> None:
    """Register `gradients(ctx, dy, *tensors, *options)`, which returns the leading gradients.

    The tensors are the inputs at the positions `kept`, and then the indices if there are any.
    """

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        y, *indices = output if isinstance(output, tuple) else (output,)
        ctx.save_for_backward(*(inputs[position] for position in kept), *indices)
        ctx.options = [v for v in inputs if not (v is None or isinstance(v, Tensor))]
        ctx.shape, ctx.count = inputs[0].shape, len(inputs)
        ctx.order = order_of(y, inputs[0])

    def backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Any, ...]:
        if has_tangent(dy):
            raise NotImplementedError(
                "for a forward-mode derivative of a gradient, run the forward pass within the "
                "dual level too"
            )
        found = gradients(ctx, arranged(dy, ctx.order), *ctx.saved_tensors, *ctx.options)
        return (*found, *[None] * (ctx.count - len(found)))

    operator.register_autograd(backward, setup_context=save)


def _differentiate_gradient(operator: Any, gradients: Callable[..., Sequence[Any]]) -> None:
    """Register `gradients(*its results' gradients, *its arguments)` for a backward operator."""

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(value for value in inputs if isinstance(value, Tensor)))
        ctx.options = [value for value in inputs if not isinstance(value, Tensor)]

    def backward(ctx: Any, *given: Tensor) -> tuple[Any, ...]:
        inputs = (*ctx.saved_tensors, *ctx.options)
        found = gradients(*given, *inputs)
        return (*found, *[None] * (len(inputs) - len(found)))

    operator.register_autograd(backward, setup_context=save)


def _windows(size: int, kernel: int, stride: int, before: int, after: int, dilation: int) -> Any:
    """Count windows. The primitive explains a size that is too small, so any result will do."""
    return torch.sym_max((size + before + after - (kernel - 1) * dilation - 1) // stride + 1, 0)


# Convolution


def _conv_options(w: Any, stride: Ints, before: Ints, after: Ints, *more: Any) -> Any:
    return _window_options(w, stride, list(zip(before, after, strict=True)), *more)


def _window_options(
    w: Any, stride: Ints, padding: Any, dilation: Ints, groups: int, algorithm: str = "auto"
) -> Any:
    """`w` is the weights, or only their shape if it is their gradient that is wanted."""
    algorithm = algorithms.for_window(
        algorithm, getattr(w, "shape", w)[2:], stride, dilation, groups
    )
    if hasattr(w, "shape"):
        algorithm = algorithms.for_weights(algorithm, w)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return window | {"groups": groups, "algorithm": algorithm}


def _conv_result(x: Tensor, w: Tensor, _: Tensor | None, *options: Any) -> Tensor:
    sizes = map(_windows, x.shape[2:], w.shape[2:], *options[:4])
    return empty(
        (x.shape[0], w.shape[0], *sizes), formats.of_conv(x, w, *options[:1], *options[2:5]), x
    )


conv = _operator(
    "conv",
    f"(Tensor x, Tensor w, Tensor? bias, {_CONV}) -> Tensor",
    _conv_result,
    lambda y, x, w, bias, *options: hp.conv(x, w, bias, **_conv_options(w, *options), out=y),
)
conv_backward_data = _operator(
    "conv_backward_data",
    f"(Tensor dy, Tensor w, SymInt[] shape, {_CONV}) -> Tensor",
    lambda dy, w, shape, *_: empty(shape, order_of(dy, w), dy),
    lambda dx, dy, w, shape, *options: hp.conv_backward_data(
        dy, w, shape, **_conv_options(w, *options), out=dx
    ),
)
conv_backward_weights = _operator(
    "conv_backward_weights",
    f"(Tensor x, Tensor dy, SymInt[] shape, {_CONV}) -> (Tensor, Tensor)",
    lambda x, dy, shape, *_: (empty(shape, order_of(x), x), x.new_empty(shape[:1])),
    lambda out, x, dy, shape, *options: hp.conv_backward_weights(
        x, dy, shape, **_conv_options(shape, *options), out=out
    ),
)


def _conv_gradients(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, *options: Any) -> Any:
    need_x, need_w, need_bias = ctx.needs_input_grad[:3]
    dx = conv_backward_data(dy, w, x.shape, *options) if need_x else None
    if not need_w:
        return dx, None, _bias_gradient(dy) if need_bias else None
    dw, db = conv_backward_weights(arranged(x, ctx.order), dy, w.shape, *options)
    return dx, dw, db if need_bias else None


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum((0, *range(2, dy.ndim)))


def _transposed_result(x: Tensor, w: Tensor, _: Tensor | None, *options: Any) -> Tensor:
    def size(cells: int, taps: int, stride: int, padding: int, extra: int, dilation: int) -> Any:
        reach = (cells - 1) * stride + (taps - 1) * dilation + 1
        return torch.sym_max(reach + extra - 2 * padding, 0)

    sizes = map(size, x.shape[2:], w.shape[2:], *options[:4])
    stride, padding, extra, dilation, groups = options[:5]
    order = formats.of_conv(x, w, stride, padding, dilation, groups, extra)
    return empty((x.shape[0], w.shape[1] * groups, *sizes), order, x)


def _transposed(y: Any, x: Any, w: Any, bias: Any, *options: Any) -> None:
    window = _window_options(w, *options[:2], *options[3:])
    hp.conv_transpose(x, w, bias, output_padding=options[2], **window, out=y)


conv_transpose = _operator(
    "conv_transpose",
    "(Tensor x, Tensor w, Tensor? bias, int[] stride, int[] padding, int[] output_padding, "
    f"int[] dilation, int groups, {_ALGORITHM}) -> Tensor",
    _transposed_result,
    _transposed,
)


def _transposed_gradients(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, *given: Any) -> Any:
    need_x, need_w, need_bias = ctx.needs_input_grad[:3]
    stride, padding, extra, *rest = given
    db = _bias_gradient(dy) if need_bias else None
    # The output padding takes back some of the trimming. Elements beyond that hold only the bias.
    after = [pad - more for pad, more in zip(padding, extra, strict=True)]
    dy = arranged(dy[(..., *(slice(cut if cut < 0 else None) for cut in after))], ctx.order)
    options = (stride, padding, [max(pad, 0) for pad in after], *rest)
    dx = conv(dy, w, None, *options) if need_x else None
    dw = conv_backward_weights(dy, arranged(x, ctx.order), w.shape, *options)[0] if need_w else None
    return dx, dw, db


def _of_data_gradient(g: Tensor, dy: Tensor, w: Tensor, _: Ints, *options: Any) -> Any:
    """Convolution is linear in each argument, so its three passes are each other's gradients."""
    return conv(g, w, None, *options), conv_backward_weights(g, dy, w.shape, *options)[0]


def _of_weights_gradient(
    gw: Tensor, gb: Tensor, x: Tensor, dy: Tensor, _: Ints, *options: Any
) -> Any:
    return conv_backward_data(dy, gw, x.shape, *options), conv(x, gw, gb, *options)


_differentiate_gradient(conv_backward_data, _of_data_gradient)
_differentiate_gradient(conv_backward_weights, _of_weights_gradient)
_differentiate(conv, _conv_gradients, 0, 1)
_differentiate(conv_transpose, _transposed_gradients, 0, 1)


# Pooling


def _pool_options(kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) -> Any:
    window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return window | {"ceil_mode": ceil}


def _pool_result(x: Tensor, order: Any, *options: Any, dtype: torch.dtype | None = None) -> Tensor:
    def size(cells: int, kernel: int, stride: int, padding: int, dilation: int) -> Any:
        if not options[4]:
            return _windows(cells, kernel, stride, padding, padding, dilation)
        count = _windows(cells, kernel, stride, padding, padding + stride - 1, dilation)
        return count - 1 if (count - 1) * stride >= cells + padding else count

    return empty((*x.shape[:2], *map(size, x.shape[2:], *options[:4])), order, x, dtype)


def _max_pool_results(x: Tensor, compact: bool, *options: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.uint8 if compact else torch.int64
    order = formats.suggested(x)
    return _pool_result(x, order, *options), _pool_result(x, order, *options, dtype=dtype)


def _pool_input(dy: Tensor, shape: Ints, last: bool) -> Tensor:
    """The layout is an argument, since a result of one pixel does not show it."""
    return empty(shape, channels_last(dy.ndim) if last else plain(dy.ndim), dy)


max_pool = _operator(
    "max_pool",
    f"(Tensor x, bool compact, {_POOL}) -> (Tensor, Tensor)",
    _max_pool_results,
    lambda out, x, compact, *options: hp.max_pool(
        x, **_pool_options(*options), return_indices="window" if compact else True, out=out
    ),
)
max_pool_backward = _operator(
    "max_pool_backward",
    f"(Tensor dy, Tensor indices, SymInt[] shape, bool last, {_POOL}) -> Tensor",
    lambda dy, indices, shape, last, *_: _pool_input(dy, shape, last),
    lambda dx, dy, indices, shape, _, *options: hp.max_pool_backward(
        dy, indices, shape, **_pool_options(*options), out=dx
    ),
)
avg_pool = _operator(
    "avg_pool",
    f"(Tensor x, str divisor, {_POOL}) -> Tensor",
    lambda x, _, *options: _pool_result(x, formats.suggested(x), *options),
    lambda y, x, divisor, *options: hp.avg_pool(
        x, **_pool_options(*options), divisor=divisor, out=y
    ),
)
avg_pool_backward = _operator(
    "avg_pool_backward",
    f"(Tensor dy, SymInt[] shape, bool last, str divisor, {_POOL}) -> Tensor",
    lambda dy, shape, last, *_: _pool_input(dy, shape, last),
    lambda dx, dy, shape, _, divisor, *options: hp.avg_pool_backward(
        dy, shape, **_pool_options(*options), divisor=divisor, out=dx
    ),
)


def _max_pool_gradients(ctx: Any, dy: Tensor, indices: Tensor, _: bool, *options: Any) -> Any:
    return [max_pool_backward(dy, indices, ctx.shape, _is_last(ctx), *options)]


def _avg_pool_gradients(ctx: Any, dy: Tensor, *options: Any) -> Any:
    return [avg_pool_backward(dy, ctx.shape, _is_last(ctx), *options)]


def _is_last(ctx: Any) -> bool:
    return bool(ctx.order != plain(len(ctx.order)))


def _of_max_pool_gradient(g: Tensor, _: Tensor, indices: Tensor, *options: Any) -> Any:
    """Pick the elements that the forward pass picked."""
    if indices.dtype == torch.uint8:
        indices = _plane_indices(indices, g.shape[2:], *options[2:6])
    picked = g.flatten(2).gather(2, indices.flatten(2).clamp(min=0)).view(indices.shape)
    return [picked.masked_fill(indices < 0, 0)]


def _plane_indices(taps: Tensor, sizes: Ints, *window: Ints) -> Tensor:
    rest, indices, step = taps.long(), 0, 1
    axes = zip(taps.shape[2:], sizes, *window, strict=True)
    for inner, (outputs, size, kernel, stride, padding, dilation) in enumerate([*axes][::-1]):
        starts = torch.arange(outputs).view(-1, *[1] * inner) * stride - padding
        indices = indices + (starts + rest % kernel * dilation) * step
        rest, step = rest // kernel, step * size
    return torch.where(taps == 255, -1, indices)


_differentiate_gradient(max_pool_backward, _of_max_pool_gradient)
_differentiate_gradient(avg_pool_backward, lambda g, dy, shape, last, *pool: [avg_pool(g, *pool)])
_differentiate(max_pool, _max_pool_gradients)
_differentiate(avg_pool, _avg_pool_gradients)


# ROI pooling


def _roi_results(x: Tensor, rois: Tensor, bins: Ints, _: float, method: str, __: str) -> Any:
    shape, order = (rois.shape[0], x.shape[1], *bins), order_of(x)
    indices = empty(shape if method == "max" else (0, 0, 0, 0), order, x, torch.int64)
    return empty(shape, order, x), indices


def _roi_options(spatial_scale: float, method: str, edges: str) -> Any:
    return {"spatial_scale": spatial_scale, "method": method, "edges": edges}


def _roi_pool(out: Any, x: Any, rois: Any, bins: Ints, *options: Any) -> None:
    by_max = options[1] == "max"
    out = out if by_max else out[0]
    hp.roi_pool(x, rois, bins, **_roi_options(*options), return_indices=by_max, out=out)


def _roi_backward(dx: Any, dy: Any, rois: Any, indices: Any, shape: Ints, *options: Any) -> None:
    indices = indices if options[2] == "max" else None
    hp.roi_pool_backward(dy, rois, shape, indices=indices, **_roi_options(*options[1:]), out=dx)


roi_pool = _operator(
    "roi_pool",
    f"(Tensor x, Tensor rois, int[] output_size, {_ROI}) -> (Tensor, Tensor)",
    _roi_results,
    _roi_pool,
)
roi_pool_backward = _operator(
    "roi_pool_backward",
    f"(Tensor dy, Tensor rois, Tensor indices, SymInt[] shape, bool last, {_ROI}) -> Tensor",
    lambda dy, rois, indices, shape, last, *_: _pool_input(dy, shape, last),
    _roi_backward,
)


def _roi_gradients(ctx: Any, dy: Tensor, rois: Tensor, indices: Tensor, *options: Any) -> Any:
    return [roi_pool_backward(dy, rois, indices, ctx.shape, _is_last(ctx), *options[1:])]


def _of_roi_gradient(g: Tensor, dy: Tensor, rois: Tensor, indices: Tensor, *options: Any) -> Any:
    if options[3] == "bilinear":
        return roi_pool(g, rois, dy.shape[2:], *options[2:])[:1]
    # A box past the end of the list may name any image, and all its indices are -1.
    images = rois[:, 0].long().clamp(0, len(g) - 1).view(-1, 1, 1, 1)
    channels = torch.arange(g.shape[1]).view(-1, 1, 1)
    return [g.flatten(2)[images, channels, indices].masked_fill(indices < 0, 0)]


_differentiate_gradient(roi_pool_backward, _of_roi_gradient)
_differentiate(roi_pool, _roi_gradients, 1)


# Linear layers

linear = _operator(
    "linear",
    "(Tensor x, Tensor w, Tensor? bias) -> Tensor",
    lambda x, w, _: x.new_empty((x.shape[0], w.shape[0])),
    lambda y, x, w, bias: hp.gemm(x, w.T, bias, beta=float(bias is not None), out=y),
)


def _linear_gradients(ctx: Any, dy: Tensor, x: Tensor, w: Tensor) -> Any:
    need_x, need_w, need_bias = ctx.needs_input_grad
    dx = linear(dy, w.T, None) if need_x else None
    dw = linear(dy.T, x.T, None) if need_w else None
    return dx, dw, _bias_gradient(dy) if need_bias else None


_differentiate(linear, _linear_gradients, 0, 1)
