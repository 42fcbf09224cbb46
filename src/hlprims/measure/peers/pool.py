"""Pooling in oneDNN."""

import functools
from ctypes import c_void_p
from typing import Any

import numpy as np

from hlprims.engine.memory import copied
from hlprims.measure.peers import Contender, PeerUnavailableError, import_peer, onednn
from hlprims.measure.peers.conv import layouts
from hlprims.measure.trial import Trial
from hlprims.problems import window as windows
from hlprims.problems.pool import AvgPool, MaxPool, Pool

_MAX, _WHOLE_WINDOW, _REAL_TAPS = 0x1FF, 0x2FF, 0x3FF


def _method(pool: Pool) -> int:
    if not isinstance(pool, AvgPool):
        return _MAX
    if pool.divisor == "include_padding" and any(axis.ceil for axis in pool.window):
        raise PeerUnavailableError("oneDNN cannot tell padding from the overhang of ceil_mode")
    return _REAL_TAPS if pool.divisor == "exclude_padding" else _WHOLE_WINDOW


def _descriptor(dnnl: onednn.OneDNN, pool: Pool, layout: str, backward: bool) -> c_void_p:
    ends = (pool.src("x"), pool.dst("y"))
    strides, dilations, before, _ = onednn.window_dims(pool.window).values()
    after = [max(a.after, a.reach(a.out) - a.before - a.size) for a in pool.window]
    arguments = (
        _method(pool),
        *(dnnl.describe(tensor.shape, layout, pool.dtype) for tensor in ends),
        *(strides, onednn.dims(windows.kernel_shape(pool.window)), dilations),
        *(before, onednn.dims(after)),
    )
    if backward:
        hint = _descriptor(dnnl, pool, layout, backward=False)
        create = "pooling_backward_primitive_desc_create"
        return dnnl.create(create, dnnl.engine, *arguments, hint, None)
    kind = onednn.TRAINING if pool.backward or _has_indices(pool) else onednn.INFERENCE
    return dnnl.create("pooling_forward_primitive_desc_create", dnnl.engine, kind, *arguments, None)


def _has_indices(pool: Pool) -> bool:
    return isinstance(pool, MaxPool) and bool(pool.indices)


def _onednn(trial: Trial, threads: int) -> list[Contender]:
    pool, isa = trial.problem, trial.job.target.name
    assert isinstance(pool, Pool)
    dnnl = onednn.load(isa, threads)
    source, result = (onednn.SRC, onednn.DST)
    if pool.backward:
        source, result = onednn.DIFF_DST, onednn.DIFF_SRC

    contenders = []
    for layout in layouts(isa)[:2]:
        inputs: dict[int, Any] = {source: trial.arrays[pool.inputs[0].name]}
        if _has_indices(pool):
            try:
                forward = _descriptor(dnnl, pool, layout, backward=False)
            except NotImplementedError:
                continue
            # oneDNN's indices are its own affair, so it finds them in the same input as we did.
            inputs[onednn.WORKSPACE] = workspace = dnnl.memory_for(forward, onednn.WORKSPACE)
            given: dict[int, Any] = {onednn.SRC: trial.arrays["x"], onednn.WORKSPACE: workspace}
            search = dnnl.contender("", forward, given, {onednn.DST: pool.dst("y")})
            search.run()
        describe = functools.partial(_descriptor, dnnl, pool, layout, pool.backward)
        contenders += dnnl.contenders({layout: describe}, inputs, {result: pool.outputs[0]})
    return contenders


def _torch(trial: Trial, threads: int) -> list[Contender]:
    """Backward, it is given the indices that its own forward pass finds."""
    pool, torch = trial.problem, import_peer("torch")
    assert isinstance(pool, Pool)
    if pool.dtype != "float32" or any(axis.before != axis.after for axis in pool.window):
        raise PeerUnavailableError("the PyTorch peer pools float32, with even padding")
    torch.set_num_threads(threads)
    x = trial.arrays.get("x", np.zeros(pool.src("x").shape, np.float32))
    x = torch.from_numpy(np.asarray(copied(x, pool.src("x")))).requires_grad_(pool.backward)
    options: dict[str, Any] = {
        "kernel_size": [axis.kernel for axis in pool.window],
        "stride": [axis.stride for axis in pool.window],
        "padding": [axis.before for axis in pool.window],
        "ceil_mode": pool.window[0].ceil,
    }
    if isinstance(pool, AvgPool):
        options["count_include_pad"] = pool.divisor != "exclude_padding"
    else:
        options["dilation"] = [axis.dilation for axis in pool.window]
    name = f"{'avg' if isinstance(pool, AvgPool) else 'max'}_pool{len(pool.window)}d"
    run = functools.partial(getattr(torch.nn.functional, name), x, **options)
    if not pool.backward:
        return [Contender(name, run, lambda: {"y": run().numpy()})]
    dy = torch.from_numpy(np.asarray(copied(trial.arrays["dy"], pool.inputs[0])))
    backward = functools.partial(torch.autograd.grad, run(), x, dy, retain_graph=True)
    return [Contender(name, backward, lambda: {"dx": backward()[0].numpy()})]


PEERS = {
    (name + direction, peer): contenders
    for name in ("max_pool", "avg_pool")
    for direction in ("", "_backward")
    for peer, contenders in {"onednn": _onednn, "torch": _torch}.items()
}
