"""Recognises the norms and attention where an exporter has spelled them out."""

import functools
import math
from collections.abc import Callable

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import Alias, Graph, Origin, Value, name_nodes
from hlprims.graph.kinds.kernels import (
    Attention,
    Broadcast,
    Gemm,
    GroupNorm,
    LayerNorm,
    Reduce,
    Softmax,
    function_of,
)
from hlprims.graph.kinds.memory import Reshape
from hlprims.graph.matching import Pattern, match, node, number, rewrite
from hlprims.problems import dims

X = Pattern("x")


def _mean(x: Pattern, name: str) -> Pattern:
    return node(Reduce, x, kind="mean", keepdims=True).named(name)


def _normalised(x: Pattern, again: Pattern) -> Pattern:
    """x / sqrt(mean(x^2) + eps). Some exporters compute x twice."""
    squares = node("pow", again, 2) | node("square", again) | node("mul", again, again)
    shifted = node("add", _mean(squares, "variance"), number("eps"))
    root = node("sqrt", shifted) | node("pow", shifted, 0.5)
    factor = node("pow", shifted, -0.5) | node("pow", root, -1) | node("div", 1, root)
    return node("div", x, root) | node("mul", x, factor)


def _scaled(x: Pattern) -> Pattern:
    return x | node("mul", x, number()) | node("div", x, number())


LAYER_NORM = _normalised(*(node("sub", X, _mean(X, name)) for name in ("mean", "mean_again")))
RMS_NORM = _normalised(X, X)
GROUP_NORM = node(Reshape, node(GroupNorm, Pattern("groups")).named("normal")).named("y")
"""An instance norm on maps that were reshaped to (N, groups, the rest), and then back."""

_SCORES = _scaled(_scaled(node(Gemm, Pattern("q"), Pattern("k")))).named("scores")
_MASKED = _SCORES | node("add", _SCORES, Pattern("mask")) | node("add", Pattern("mask"), _SCORES)
_WEIGHTS = node(Softmax, _MASKED, log=False).named("weights")
_IS_NAN = node("equal", node("equal", Pattern("weights"), Pattern("weights")), 0).named("is_nan")
ATTENTION = node(Gemm, _WEIGHTS | node("where", _IS_NAN, 0, _WEIGHTS), Pattern("v"))
"""Exporters give a query that attends to nothing 0 by where(isnan(p), 0, p)."""

_REPEATED = node(Reshape, node(Broadcast, X).named("copies"))
_FACTOR = node("mul", X, number("factor")) | node("div", X, number("divisor"))
_TERM = node("add", X, number("term")) | node("sub", X, number("term"))


def recognise(graph: Graph) -> None:
    rewrite(graph, LAYER_NORM | RMS_NORM, _layer_norm)
    rewrite(graph, GROUP_NORM, _group_norm)
    rewrite(graph, ATTENTION, functools.partial(_attention, functools.cache(_with_nan_rows)))


def _layer_norm(x: Value, variance: Value, eps: float | Value, **means: Value) -> Value | None:
    assert isinstance(variance.op, Reduce)
    if isinstance(eps, Value) or eps < 0 or any(each.op != variance.op for each in means.values()):
        return None
    axes = variance.op.axis
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    normal = ops.apply(LayerNorm(-len(axes), eps, rms=not means), ops.transpose(x, order))
    return ops.transpose(normal, np.argsort(order).tolist())


def _group_norm(groups: Value, normal: Value, y: Value) -> Value | None:
    assert normal.node and isinstance(normal.op, GroupNorm)
    x = match(node(Reshape, X), groups).get("x")
    affine = zip(normal.node.inputs[1:], (1, 0), strict=False)
    if not (x and all(v.data is not None and np.all(v.data == n) for v, n in affine)):
        return None
    fits = x.shape == y.shape and x.ndim > 1 and x.shape[0] == groups.shape[0]
    return ops.apply(normal.op, x) if fits and not x.shape[1] % normal.op.groups else None


def _attention(
    with_nan_rows: Callable[[Value], Value],
    q: Value,
    k: Value,
    v: Value,
    scores: Value,
    weights: Value,
    mask: Value | None = None,
    is_nan: Value | None = None,
) -> Value | None:
    """softmax(scale q k^T + mask) v, with the scale on either factor or on their product."""
    assert isinstance(weights.op, Softmax)
    (q, first), (k, second), (product, third) = map(_unscaled, (q, k, scores))
    if weights.op.axis not in (-1, weights.ndim - 1) or min(q.ndim, k.ndim, v.ndim) < 2:
        return None
    if not (isinstance(product.op, Gemm) and product.shape == weights.shape):
        return None
    # The kernel's heads are compiled in, and products take any sizes.
    if not dims.are_fixed([*weights.shape[1:-2], q.shape[-1], v.shape[-1]]):
        return None
    if not math.isfinite(scale := first * second * third):
        return None
    if mask and mask.data is not None and np.all(mask.data == 0):
        mask = None
    if mask and not is_nan:
        mask = with_nan_rows(mask)
    k, v = (without_repeats(each, q) for each in (ops.swap(k), v))
    return ops.apply(Attention(scale=scale), q, k, v, mask)


def without_repeats(x: Value, q: Value) -> Value:
    """Exporters copy each head of keys for the queries that share it. The kernel needs one."""
    if (found := match(_REPEATED, x)) and x.ndim == 4 and x.shape[:2] == q.shape[:2]:
        source, copies = found["x"], found["copies"].shape
        if len(copies) == 5 and x.shape == (copies[0], copies[1] * copies[2], *copies[3:]):
            is_whole = source.shape == (*copies[:2], 1, *copies[3:])
            return ops.reshape(source, (*copies[:2], *copies[3:])) if is_whole else x
    return x


def _with_nan_rows(mask: Value) -> Value:
    """The softmax of a row of -inf is NaN, where the kernel gives 0 unless the mask has a NaN."""
    if _is_finite(mask):
        return mask
    tops = ops.reduce(mask, "max", range(mask.ndim)[-1:], True)
    checked = ops.binary("add", mask, ops.binary("mul", tops, 0))
    name_nodes([checked], Origin("", "mask"))
    return checked


def _is_finite(value: Value) -> bool:
    """Whether it is a finite constant, or made from integers by steps that cannot overflow."""
    room = float(np.finfo(np.float32).max)
    while value.node and "float" in value.dtype:
        found = match(_FACTOR | _TERM, value)
        if isinstance(factor := found.get("factor"), float):
            room /= max(abs(factor), 1)
        elif isinstance(term := found.get("term"), float):
            room -= abs(term)
        elif not (isinstance(value.op, Alias) or function_of(value) == "cast"):
            return False
        value = value.node.inputs[0]
    if value.data is not None:
        return bool(np.all(abs(value.data) <= room))
    return "float" not in value.dtype and room >= 2.0**64


def _unscaled(value: Value) -> tuple[Value, float]:
    """Take constant factors off a value."""
    scale = 1.0
    while (found := match(_FACTOR, value)) and found["x"].shape == value.shape:
        if not (isinstance(n := found.get("factor", found.get("divisor")), float) and n):
            break
        value, scale = found["x"], scale * n if "factor" in found else scale / n
    return value, scale
