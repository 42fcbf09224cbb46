"""Forward convolution in oneDNN and PyTorch."""

import functools
from ctypes import c_void_p
from typing import Any

import numpy as np

from hlprims.measure.peers import Contender, PeerUnavailableError, import_peer, onednn
from hlprims.measure.trial import Trial
from hlprims.problems.conv import Conv, ConvGeometry

DIRECT = 1


def layouts(isa: str) -> list[str]:
    """Return oneDNN's layouts for maps. With "any" it may also mix them, as for a first layer."""
    return ["channels_last", "blocked16" if isa == "avx512" else "blocked8", "any"]


def filter_shape(conv: ConvGeometry) -> tuple[int, ...]:
    shape = conv.filters("w").shape
    return (conv.groups, conv.group_outputs, *shape[1:]) if conv.groups > 1 else shape


def forward_descriptor(dnnl: onednn.OneDNN, conv: Conv, layout: str, kind: int) -> c_void_p:
    first_layer = layout.startswith("blocked") and conv.in_channels < 8 and conv.groups == 1
    return dnnl.create(
        "convolution_forward_primitive_desc_create",
        *(dnnl.engine, kind, DIRECT),
        dnnl.describe(conv.in_maps("x").shape, "plain" if first_layer else layout),
        dnnl.describe(filter_shape(conv), "any"),
        dnnl.describe([conv.out_channels], "plain") if conv.bias else None,
        dnnl.describe(conv.out_maps("y").shape, layout),
        *onednn.window_dims(conv.window).values(),
        dnnl.attributes(conv.post),
    )


def _onednn(trial: Trial, threads: int, only: str | None = None) -> list[Contender]:
    conv, arrays, isa = trial.problem, trial.arrays, trial.job.target.name
    assert isinstance(conv, Conv)
    dnnl = onednn.load(isa, threads)
    inputs = {onednn.SRC: arrays["x"], onednn.WEIGHTS: arrays["w"].reshape(filter_shape(conv))}
    if conv.bias:
        inputs[onednn.BIAS] = arrays["bias"]
    descriptors = {
        layout: functools.partial(forward_descriptor, dnnl, conv, layout, onednn.INFERENCE)
        for layout in ([only] if only else layouts(isa))
    }
    return dnnl.contenders(descriptors, inputs, {onednn.DST: conv.outputs[0]})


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
    """Run on the very array that we get, or on a plain one if ours is blocked."""
    conv, torch = trial.problem, import_peer("torch")
    assert isinstance(conv, Conv)
    if any(str(op) != "relu" for op in conv.post):
        raise PeerUnavailableError("the PyTorch peer has no post-op but relu")
    torch.set_num_threads(threads)
    weights = [trial.arrays[name] for name in ("w", "bias") if name in trial.arrays]
    tensors = [torch.from_numpy(np.asarray(array)) for array in (trial.inputs[0], *weights)]
    function = getattr(torch, f"conv{len(conv.window)}d")
    convolve = functools.partial(function, *tensors, **torch_arguments(conv))

    def run() -> Any:
        return convolve().relu_() if conv.post else convolve()

    return [Contender(function.__name__, run, lambda: {"y": run().numpy()})]


PEERS = {
    ("conv", "onednn"): _onednn,
    ("conv", "onednn-channels-last"): functools.partial(_onednn, only="channels_last"),
    ("conv", "torch"): _torch,
}
