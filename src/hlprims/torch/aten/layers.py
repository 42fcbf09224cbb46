"""Products, pooling, norms and resampling."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from hlprims.graph import ops
from hlprims.graph.einsum import einsum
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import (
    Attention,
    AvgPool,
    ConvTranspose,
    GroupNorm,
    MaxPool,
    Softmax,
)
from hlprims.graph.ops import binary
from hlprims.graph.patterns import without_repeats
from hlprims.graph.resampling import Resampling
from hlprims.problems import dims, guards
from hlprims.problems.resize import ratio_of
from hlprims.problems.types import FLOATS
from hlprims.torch.aten.table import Call, layer, operator

LONG_SIDE = 4096
"""One plan enlarges any side up to this by a whole factor."""


def _maps(call: Call) -> Value:
    if f"{call.x.ndim - 1}d" in call.name:
        raise UnsupportedError("the input has no batch axis")
    return call.x


def _parameter(call: Call, name: str) -> Value | None:
    """Kernels hold a bias or a norm's weight in float32, whatever the type of the data."""
    return call.given[name] and ops.cast(call.given[name], "float32")


def _pairs(call: Call) -> Any:
    padding = call.per_axis("padding", 0)
    return (
        padding
        if isinstance(padding, str)
        else [(p, p) for p in np.broadcast_to(padding, call.x.ndim - 2).tolist()]
    )


@layer("conv*", "conv_transpose*", "convolution")
def _conv(call: Call) -> Value:
    arrays = _maps(call), call.tensor("weight"), _parameter(call, "bias")
    window = {name: call.per_axis(name, 1) for name in ("stride", "dilation", "groups")} | {
        "padding": _pairs(call)
    }
    if call.given.get("transposed", "output_padding" in call.given):
        return ops.apply(
            ConvTranspose(output_padding=call.per_axis("output_padding", 0), **window), *arrays
        )
    return ops.convolve(*arrays, **window)


@layer("linear")
def _linear(call: Call) -> Value:
    weight = call.tensor("weight")
    y = ops.matmul(call.x, ops.swap(weight) if weight.ndim > 1 else weight)
    return binary("add", y, call.tensor("bias")) if call.given["bias"] else y


@layer("matmul", "mm", "bmm")
def _matmul(call: Call) -> Value:
    return ops.matmul(call.x, call.tensor("other" if call.name == "matmul" else "mat2"))


@layer("addmm", "baddbmm")
def _add_product(call: Call) -> Value:
    factors = ("mat1", "mat2") if call.name == "addmm" else ("batch1", "batch2")
    y, alpha, beta = ops.matmul(*map(call.tensor, factors)), call.given["alpha"], call.given["beta"]
    y = y if alpha == 1 else binary("mul", y, alpha)
    return binary("add", y, call.x if beta == 1 else binary("mul", call.x, beta)) if beta else y


@layer("einsum")
def _einsum(call: Call) -> Value:
    return einsum(call.given["input"], [ops.cast(v, call.dtype) for v in call.given["tensors"]])


@layer("scaled_dot_product_attention")
def _attention(call: Call) -> Value:
    given = call.given
    if given["dropout_p"]:
        raise UnsupportedError("it has dropout")
    k, v = (without_repeats(call.tensor(name), call.x) for name in ("key", "value"))
    arrays = call.x, k, v, given["attn_mask"]
    return ops.apply(Attention(causal=given["is_causal"], scale=given["scale"]), *arrays)


@layer("max_pool*", "max_pool*_with_indices", "avg_pool*")
def _pool(call: Call) -> list[Value]:
    if call.given.get("divisor_override"):
        raise UnsupportedError("it has a divisor_override")
    size = call.per_axis("kernel_size")
    window = {
        "kernel": size,
        "stride": call.per_axis("stride", size),
        "padding": _pairs(call),
        "ceil_mode": bool(call.given["ceil_mode"]),
    }
    if call.name.startswith("max"):
        return [ops.apply(MaxPool(dilation=call.per_axis("dilation"), **window), _maps(call))]
    divisor = "include_padding" if call.given["count_include_pad"] else "exclude_padding"
    return [ops.apply(AvgPool(divisor=divisor, **window), _maps(call))]


@layer("adaptive_avg_pool*", "_adaptive_avg_pool*")
def _adaptive_pool(call: Call) -> Value:
    x, bins = _maps(call), call.shapes[0][2:]
    if math.prod(bins) == 1:
        return ops.reduce(x, "mean", range(2, x.ndim), keepdims=True)
    if np.any(np.mod(x.shape[2:], bins)):
        raise UnsupportedError("its bins differ in size")
    return ops.apply(
        AvgPool(kernel=tuple(np.floor_divide(x.shape[2:], bins).tolist()), padding=0), x
    )


@layer("mean", "sum", "amax", "amin")
def _reduce(call: Call) -> Value:
    kind = call.name.removeprefix("a")
    return ops.reduce(call.x, kind, call.given.get("dim") or None, call.given.get("keepdim", False))


@operator("any", "all")
def _any(call: Call) -> Value:
    if call.given.get("dim") == []:
        raise UnsupportedError("it has no axes")
    axes, kind = call.given.get("dim"), "max" if call.name == "any" else "min"
    truth = ops.cast(call.given["input"], "bool")
    return ops.reduce(
        truth, kind, [axes] if isinstance(axes, int) else axes, call.given.get("keepdim", False)
    )


@operator("argmax", "argmin")
def _place_of(call: Call) -> Value:
    x, axis = call.given["input"], call.given["dim"]
    rows = ops.reshape(x, [-1]) if axis is None else x
    return ops.reshape(ops.arg_extreme(rows, call.name[3:], axis or 0, False), call.shapes[0])


@operator("batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training")
def _batch_norm(call: Call) -> list[Value]:
    given = call.given
    if given.get("training") or not given["running_var"]:
        raise UnsupportedError("it takes its statistics from the batch")
    weight, bias = (
        given["weight"] or constant(1, np.float32),
        given["bias"] or constant(0, np.float32),
    )
    return [
        ops.batch_norm(
            call.x, weight, bias, given["running_mean"], given["running_var"], given["eps"]
        )
    ]


@layer("layer_norm", "native_layer_norm", "rms_norm")
def _layer_norm(call: Call) -> list[Value]:
    given, is_rms = call.given, call.name == "rms_norm"
    if given["eps"] is None and call.dtype != "float32":
        raise UnsupportedError("its eps is left to PyTorch")
    eps = float(np.finfo(np.float32).eps) if given["eps"] is None else given["eps"]
    weight, bias = call.operand("weight"), None if is_rms else call.operand("bias")
    return [ops.layer_norm(call.x, weight, bias, -len(given["normalized_shape"]), eps, is_rms)]


@layer("group_norm", "native_group_norm", "instance_norm")
def _group_norm(call: Call) -> list[Value]:
    given, x = call.given, call.x
    if given.get("running_var") or not given.get("use_input_stats", True):
        raise UnsupportedError("it has running statistics")
    groups = given.get("num_groups") or given.get("group") or x.shape[1]
    weight = _parameter(call, "weight") or constant(np.ones(x.shape[1], np.float32))
    return [
        ops.apply(GroupNorm(groups=groups, eps=given["eps"]), x, weight, _parameter(call, "bias"))
    ]


@layer("softmax", "_softmax", "log_softmax", "_log_softmax")
def _softmax(call: Call) -> Value:
    return ops.apply(Softmax(axis=call.given["dim"], log="log" in call.name), call.x)


@layer(
    "upsample_nearest*",
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
)
def _upsample(call: Call) -> Value:
    x, given, size = call.x, call.given, call.shapes[0][2:]
    factors = given.get("scale_factors") or [
        given[key] for key in given if key.startswith("scales")
    ]
    sizes = dict(enumerate(size, 2))
    scales = dict(enumerate(factors, 2)) if all(factors) and not given.get("align_corners") else {}
    if any(scale != 1 and sizes[axis] == x.shape[axis] for axis, scale in scales.items()):
        raise UnsupportedError("it has a scale that leaves the size as it is")
    if "nearest" not in call.name:
        if call.dtype not in FLOATS:
            raise UnsupportedError("PyTorch interpolates bytes in a fixed point of its own")
        coordinates = "align_corners" if given["align_corners"] else "half_pixel"
        return Resampling("cubic" if "cubic" in call.name else "linear", coordinates).apply(
            x, sizes, scales
        )
    if not all(_has_exact_places(x.shape[a], n, scales.get(a)) for a, n in sizes.items()):
        raise UnsupportedError("PyTorch rounds some of its positions the other way")
    return Resampling("nearest", "asymmetric").apply(x, sizes, scales)


def _has_exact_places(size: int, count: int, scale: float | None) -> bool:
    """Whether PyTorch takes the nearest pixels that we do, in float32 and where it just halves."""
    factor = dims.typical(count) // dims.typical(size)
    is_whole = scale in (None, factor) and guards.equal(count, factor * size)
    if is_whole and isinstance(size, dims.Dim) and size <= LONG_SIDE:
        size, count = LONG_SIDE, factor * LONG_SIDE
    size, count = int(size), int(count)
    places, ratio = np.arange(count), ratio_of(scale) if scale else Fraction(count, size)
    ours = places * ratio.denominator // ratio.numerator
    theirs = np.floor(places.astype(np.float32) * np.float32(1 / (scale or ratio)))
    return np.array_equal(ours, theirs) and (count != 2 * size or np.array_equal(ours, places // 2))
