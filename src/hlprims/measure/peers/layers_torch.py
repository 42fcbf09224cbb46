"""The layers between convolutions in PyTorch, on the very arrays that we get."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hlprims.engine import memory
from hlprims.measure.peers import Contender, Peer, PeerUnavailableError, import_peer
from hlprims.measure.trial import Trial
from hlprims.problems.scalar import Expression

Tensors = dict[str, Any]
Call = Callable[[], Any]

_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
_UNARY = {"relu": "relu", "gelu": "gelu", "swish": "silu", "hardswish": "hardswish"}
_UNARY |= {name: name for name in ("sigmoid", "tanh", "exp", "mish")}


def _softmax(torch: Any, problem: Any, t: Tensors) -> Call:
    function = torch.log_softmax if problem.log else torch.softmax
    out = {"out": t["y"]} if t["y"].is_contiguous() else {}
    return functools.partial(function, t["x"], problem.axes[0], **out)


def _reduce(torch: Any, problem: Any, t: Tensors) -> Call:
    function = getattr(torch, {"max": "amax", "min": "amin"}.get(problem.kind, problem.kind))
    return functools.partial(function, t["x"], problem.axes, t["y"].ndim == t["x"].ndim, out=t["y"])


def _norm(torch: Any, problem: Any, t: Tensors) -> Call:
    functions, affine = torch.nn.functional, (t.get("weight"), t.get("bias"), problem.eps)
    given: tuple[Any, ...]
    if problem.channel is not None:
        function, given = functions.group_norm, (t["x"].shape[1] // problem.group, *affine)
    elif problem.rms:
        function, given = functions.rms_norm, (problem.affine_shape, *affine[::2])
    else:
        function, given = functions.layer_norm, (problem.affine_shape, *affine)
    finish = _chain(torch, problem.post, t)
    return lambda: finish(y := function(t["x"], *given), y)


def _elementwise(torch: Any, problem: Any, t: Tensors) -> Call:
    if not problem.post:
        return functools.partial(t["y"].copy_, t["x"])
    return functools.partial(_chain(torch, problem.post, t), t["x"], t["y"])


def _chain(torch: Any, chain: Expression, t: Tensors) -> Callable[[Any, Any], Any]:
    """Return a function that takes a step at a time, and allocates nothing."""
    steps = []
    for op in chain:
        if op.name in _BINARY and op.operand:
            steps.append(functools.partial(getattr(torch, op.name), other=t[op.operand.name]))
        elif str(op) == "relu":
            steps.append(functools.partial(torch.clamp_min, min=0))
        elif str(op) in _UNARY:
            steps.append(getattr(torch.ops.aten, _UNARY[op.name]).out)
        else:
            raise PeerUnavailableError(f"the PyTorch peer has no {op}")

    def run(value: Any, out: Any) -> Any:
        for step in steps:
            value = step(value, out=out)
        return value

    return run


def _resize(torch: Any, problem: Any, t: Tensors) -> Call:
    rank, coordinates = t["x"].ndim - 2, problem.coordinates
    if problem.mode == "linear" and coordinates in ("half_pixel", "align_corners"):
        name, more = ("linear", "bilinear", "trilinear")[rank - 1], [coordinates == "align_corners"]
    elif (coordinates, problem.rounding) in [
        ("asymmetric", "floor"),
        ("half_pixel", "round_prefer_ceil"),
    ]:
        name, more = "nearest" + "_exact" * (coordinates == "half_pixel"), []
    else:
        raise PeerUnavailableError(f"PyTorch cannot resize with {coordinates} coordinates")
    function = getattr(torch.ops.aten, f"{'_' * ('exact' in name)}upsample_{name}{rank}d").out
    return functools.partial(function, t["x"], t["y"].shape[2:], *more, out=t["y"])


def _attention(torch: Any, problem: Any, t: Tensors) -> Call:
    return functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(t["q"], t["k"], t["v"], t.get("mask")),
        is_causal=problem.causal,
        scale=problem.scale,
        enable_gqa=t["q"].shape[:-2] != t["k"].shape[:-2],
    )


def _contenders(
    prepare: Callable[[Any, Any, Tensors], Call], trial: Trial, threads: int
) -> list[Contender]:
    torch, problem = import_peer("torch"), trial.problem
    torch.set_num_threads(threads)
    if any(tensor.quantization for tensor in problem.inputs + problem.outputs):
        raise PeerUnavailableError("the PyTorch peer has no quantised layers")

    def viewed(array: Any) -> Any:
        if array.dtype.name != "bfloat16":
            return torch.from_numpy(np.asarray(array))
        return torch.from_numpy(np.asarray(array).view(np.int16)).view(torch.bfloat16)

    given = {t.name: memory.copied(trial.arrays[t.name], t) for t in problem.inputs}
    given["y"] = memory.allocator(problem.outputs[0])()
    run = prepare(torch, problem, {name: viewed(array) for name, array in given.items()})
    return [Contender("eager", run, lambda: {"y": run().float().numpy()})]


PEERS: dict[tuple[str, str], Peer] = {
    (name, "torch"): functools.partial(_contenders, prepare)
    for name, prepare in {
        "softmax": _softmax,
        "reduce": _reduce,
        "layer_norm": _norm,
        "group_norm": _norm,
        "elementwise": _elementwise,
        "resize": _resize,
        "attention": _attention,
    }.items()
}
