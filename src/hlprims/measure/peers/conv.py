"""The passes of convolution in oneDNN and PyTorch."""

import functools
from collections.abc import Callable
from ctypes import c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from hlprims.engine.memory import allocator, copied
from hlprims.measure.peers import Contender, PeerUnavailableError, import_peer, onednn
from hlprims.measure.trial import Trial
from hlprims.problems.conv import Conv, ConvBackwardData, ConvBackwardWeights, ConvGeometry
from hlprims.problems.types import BYTES
from hlprims.schedules.targets import TARGETS

DIRECT = 1


def layouts(isa: str) -> list[str]:
    """Return oneDNN's layouts for activations. With "any" it may mix them, as in a first layer."""
    return ["channels_last", f"blocked{TARGETS[isa].block}", "any"]


def filter_shape(conv: ConvGeometry) -> tuple[int, ...]:
    shape = conv.filters("w").shape
    return (conv.groups, conv.group_outputs, *shape[1:]) if conv.groups > 1 else shape


def _describe(
    dnnl: onednn.OneDNN, conv: ConvGeometry, layout: str
) -> tuple[c_void_p, c_void_p, c_void_p, c_void_p]:
    """Return descriptors of the input, the weights, the bias and the output."""
    first_layer = layout.startswith("blocked") and conv.in_channels < 8 and conv.groups == 1
    result = conv.outputs[0].dtype
    return (
        dnnl.describe(conv.src("x").shape, "plain" if first_layer else layout, conv.dtype),
        dnnl.describe(filter_shape(conv), "any", conv.filters("w").dtype),
        dnnl.describe([conv.out_channels], "plain", getattr(conv, "bias_dtype", result)),
        dnnl.describe(conv.dst("y").shape, layout, result),
    )


def _forward(dnnl: onednn.OneDNN, conv: ConvGeometry, layout: str, given: Any = None) -> c_void_p:
    """Describe inference, or else the training pass that a backward pass takes as its hint."""
    x, w, bias, y = _describe(dnnl, conv, layout)
    infers = isinstance(conv, Conv)
    return dnnl.create(
        "convolution_forward_primitive_desc_create",
        *(dnnl.engine, onednn.INFERENCE if infers else onednn.TRAINING, DIRECT),
        *(x, w, bias if getattr(conv, "bias", True) else None, y),
        *onednn.window_dims(conv.window).values(),
        dnnl.attributes(getattr(conv, "post", ()), given, 3 if conv.groups > 1 else 1),
    )


def _backward(dnnl: onednn.OneDNN, conv: ConvGeometry, layout: str) -> c_void_p:
    x, w, bias, y = _describe(dnnl, conv, layout)
    to_data = isinstance(conv, ConvBackwardData)
    return dnnl.create(
        f"convolution_backward_{'data' if to_data else 'weights'}_primitive_desc_create",
        *(dnnl.engine, DIRECT),
        *((x, w, y) if to_data else (x, w, bias, y)),
        *onednn.window_dims(conv.window).values(),
        *(_forward(dnnl, conv, layout), None),
    )


_ROLES = {
    "x": onednn.SRC,
    "w": onednn.WEIGHTS,
    "bias": onednn.BIAS,
    "y": onednn.DST,
    "dx": onednn.DIFF_SRC,
    "dw": onednn.DIFF_WEIGHTS,
    "db": onednn.DIFF_BIAS,
    "dy": onednn.DIFF_DST,
}


def _onednn(trial: Trial, threads: int, only: str | None = None) -> list[Contender]:
    conv, isa = _checked(trial), trial.job.target.name
    dnnl = onednn.load(isa, threads)
    given = onednn.parameters(conv, trial.arrays)
    arrays = {k: v.reshape(filter_shape(conv)) if k == "w" else v for k, v in trial.arrays.items()}
    inputs = {_ROLES[name]: array for name, array in arrays.items() if name in _ROLES} | given
    outputs = {
        _ROLES[t.name]: replace(t, shape=filter_shape(conv)) if t.name == "dw" else t
        for t in conv.outputs
    }
    describe = functools.partial(_forward, given=given) if isinstance(conv, Conv) else _backward
    descriptors = {
        layout: functools.partial(describe, dnnl, conv, layout)
        for layout in ([only] if only else layouts(isa))
    }
    return [each.reshaped(conv) for each in dnnl.contenders(descriptors, inputs, outputs)]


def _checked(trial: Trial) -> ConvGeometry:
    conv = trial.problem
    assert isinstance(conv, ConvGeometry)
    if isinstance(conv, ConvBackwardData) and (conv.bias or conv.post or conv.transposed):
        raise PeerUnavailableError("no peer has a bias or post-ops in a backward pass")
    if isinstance(conv, ConvBackwardData) and conv.dtype in BYTES:
        raise PeerUnavailableError("no peer has a backward pass on bytes")
    return conv


def torch_arguments(conv: ConvGeometry) -> dict[str, Any]:
    if any(axis.before != axis.after for axis in conv.window):
        raise PeerUnavailableError("PyTorch has no uneven padding")
    return {
        "stride": [axis.stride for axis in conv.window],
        "padding": [axis.before for axis in conv.window],
        "dilation": [axis.dilation for axis in conv.window],
        "groups": conv.groups,
    }


def _torch(trial: Trial, threads: int) -> list[Contender]:
    """Run on the very arrays that we get, or on plain ones if ours are blocked."""
    conv, torch = _checked(trial), import_peer("torch")
    if conv.dtype != "float32":
        raise PeerUnavailableError("the PyTorch peer has only float32")
    torch.set_num_threads(threads)
    arrays = {t.name: copied(trial.arrays[t.name], t) for t in conv.inputs}
    tensors = {name: torch.from_numpy(np.asarray(array)) for name, array in arrays.items()}
    run = (_torch_forward if isinstance(conv, Conv) else _torch_backward)(torch, conv, tensors)

    def results() -> dict[str, Any]:
        computed = (tensor.numpy() for tensor in run() if tensor is not None)
        return dict(zip((tensor.name for tensor in conv.outputs), computed, strict=False))

    return [Contender(f"conv{len(conv.window)}d", run, results)]


def _torch_forward(torch: Any, conv: Any, tensors: dict[str, Any]) -> Callable[[], Any]:
    if any(str(op) != "relu" for op in conv.post):
        raise PeerUnavailableError("the PyTorch peer has no post-op but relu")
    function = getattr(torch, f"conv{len(conv.window)}d")
    convolve = functools.partial(function, *tensors.values(), **torch_arguments(conv))
    return lambda: [convolve().relu_() if conv.post else convolve()]


def _torch_backward(torch: Any, conv: Any, tensors: dict[str, Any]) -> Callable[[], Any]:
    # The tensor whose gradient is sought gives only its shape and layout.
    to_weights = isinstance(conv, ConvBackwardWeights)
    sought = torch.from_numpy(np.asarray(allocator(conv.outputs[0])()))
    x, w = (tensors["x"], sought) if to_weights else (sought, tensors["w"])
    backward = functools.partial(
        torch.ops.aten.convolution_backward,
        *(tensors["dy"], x, w, [conv.out_channels]),
        **torch_arguments(conv),
        transposed=False,
        output_padding=[0],
        output_mask=[not to_weights, to_weights, to_weights],
    )
    return lambda: backward()[to_weights:]


def _onednn_float32(trial: Trial, threads: int) -> list[Contender]:
    """Without an instruction for bfloat16, oneDNN's float32 on the same numbers is its fastest."""
    conv = _checked(trial)
    if conv.dtype != "bfloat16":
        raise PeerUnavailableError("onednn-float32 is a peer only for bfloat16")
    weights: Any = {"weight_dtype": "float32"} if hasattr(conv, "weight_dtype") else {}
    return _onednn(trial.widened(replace(conv, dtype="float32", **weights)), threads)


PEERS = {
    (primitive, name): peer
    for primitive in ("conv", "conv_backward_data", "conv_backward_weights")
    for name, peer in {
        "onednn": _onednn,
        "onednn-channels-last": functools.partial(_onednn, only="channels_last"),
        "onednn-float32": _onednn_float32,
        "torch": _torch,
    }.items()
}
