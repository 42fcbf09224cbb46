"""The layers between convolutions in oneDNN, as far as it has them, in our layouts."""

import functools
from collections.abc import Callable
from ctypes import c_float, c_int64, c_void_p
from typing import Any

from hlprims.measure.peers import Contender, Peer, PeerUnavailableError, onednn
from hlprims.measure.trial import Trial

# From dnnl_types.h.
_ROLES = {"x": onednn.SRC, "weight": 51, "bias": 52}
_SOFTMAX, _NEAREST, _SCALE, _SHIFT, _RMS = 0x30000, 0x2FFF0, 0x2, 0x4, 0x20
_REDUCTIONS = {"max": 0x2FFF2, "min": 0x2FFF3, "sum": 0x2FFF4, "mean": 0x2FFF6}
_ELTWISE = {"relu": 0x20, "tanh": 0x21, "sigmoid": 0x29, "exp": 0x2A, "swish": 0x2C, "gelu": 0x31}

Description = tuple[Any, ...]
"""The name of a primitive, and the arguments that come between the engine and the attributes."""


def _softmax(problem: Any, x: c_void_p, y: c_void_p) -> Description:
    return "softmax_forward", onednn.INFERENCE, _SOFTMAX + problem.log, x, y, problem.axes[0]


def _reduce(problem: Any, x: c_void_p, y: c_void_p) -> Description:
    return "reduction", _REDUCTIONS[problem.kind], x, y, c_float(0), c_float(0)


def _norm(problem: Any, x: c_void_p, y: c_void_p) -> Description:
    if problem.post or (problem.channel is None and len(problem.axes) > 1):
        raise NotImplementedError
    flags = _SCALE * bool(problem.weight) | _SHIFT * bool(problem.bias) | _RMS * problem.rms
    kind, own = "layer", None
    if problem.channel is not None:
        kind, own = "group", c_int64(problem.x.shape[1] // problem.group)
    return f"{kind}_normalization_forward", onednn.INFERENCE, x, y, own, c_float(problem.eps), flags


def _elementwise(problem: Any, x: c_void_p, y: c_void_p) -> Description:
    if (name := " ".join(map(str, problem.post))) not in _ELTWISE:
        raise NotImplementedError
    numbers = c_float(name == "swish"), c_float(0)
    return "eltwise_forward", onednn.INFERENCE, _ELTWISE[name], x, y, *numbers


def _resize(problem: Any, x: c_void_p, y: c_void_p) -> Description:
    if problem.coordinates != "half_pixel":
        raise NotImplementedError
    return "resampling_forward", onednn.INFERENCE, _NEAREST + (problem.mode == "linear"), None, x, y


def _contenders(
    describe: Callable[..., Description], trial: Trial, threads: int
) -> list[Contender]:
    problem: Any = trial.problem
    x, y, dnnl = problem.x, problem.y, onednn.load(trial.job.target.name, threads)
    if x.quantization or y.quantization:
        raise PeerUnavailableError("the oneDNN peer has these layers only in float32 and bfloat16")
    if len(y.shape) < len(x.shape):
        for axis in problem.axes:
            y = y.with_axis(axis)

    def descriptor() -> c_void_p:
        ends = (dnnl.describe(t.shape, t.layout, t.dtype) for t in (x, y))
        name, *arguments = describe(problem, *ends)
        return dnnl.create(f"{name}_primitive_desc_create", dnnl.engine, *arguments, None)

    inputs = {_ROLES[name]: array for name, array in trial.arrays.items() if name in _ROLES}
    found = dnnl.contenders({"": descriptor}, inputs, {onednn.DST: y})
    return [each.reshaped(problem) for each in found]


PEERS: dict[tuple[str, str], Peer] = {
    (name, "onednn"): functools.partial(_contenders, describe)
    for name, describe in {
        "softmax": _softmax,
        "reduce": _reduce,
        "layer_norm": _norm,
        "group_norm": _norm,
        "elementwise": _elementwise,
        "resize": _resize,
    }.items()
}
