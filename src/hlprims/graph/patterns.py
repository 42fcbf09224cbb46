"""Recognises the norms and attention where an exporter has spelled them out.

Each rule looks at the last value of a pattern. It returns what that value is, and the values on the
way, which nothing else may read.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import VIEWS, Graph, Value

Match: TypeAlias = tuple[Value, list[Value]] | None


def recognise(graph: Graph) -> None:
    attention = functools.partial(_attention, functools.cache(_with_nan_rows))
    for rule in (_layer_norm, _group_norm, attention):
        _apply(rule, graph)


def _apply(rule: Callable[[Value], Match], graph: Graph) -> None:
    readers = graph.readers()
    for value in graph.values():
        if match := rule(value):
            found, inside = match
            if all(reader is value or reader in inside for v in inside for reader in readers[v]):
                value.become(found, [v.node for v in inside if v.node])


def _step(value: Value, name: str, *numbers: float) -> list[Value]:
    """Return what a value reads if it is just this post-op, with these numbers if any are given."""
    node = value.node
    if not (node and node.op == "elementwise" and len(node.chain) == 1):
        return []
    (link,) = node.chain
    return node.reads if link.name == name and numbers in ((), link.numbers) else []


def _number(value: Value) -> float:
    assert value.node
    return float(value.node.chain[0].numbers[0])


def _mean(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    node = value.node
    if node and node.op == "reduce" and node.options["kind"] == "mean" and node.options["keepdims"]:
        return node.inputs[0], node.options["axis"]
    return None


def _layer_norm(value: Value) -> Match:
    """d / sqrt(mean(d^2) + eps), where d is x less its mean, or for an RMS norm x itself."""
    if len(pair := _step(value, "div")) == 2:
        (centred, root), inside = pair, pair[1:]
        shifted = _step(root, "sqrt") or _step(root, "pow", 0.5)
    elif len(pair := _step(value, "mul")) == 2:
        (centred, factor), inside = pair, pair[1:]
        shifted = _step(factor, "pow", -0.5)
        if roots := _step(factor, "pow", -1):
            shifted, inside = _step(roots[0], "sqrt"), inside + roots
    else:
        return None
    if (
        not shifted
        or len(variance := _step(shifted[0], "add")) != 1
        or not (mean := _mean(variance[0]))
    ):
        return None
    (squares, axes), eps = mean, _number(shifted[0])
    squared = _step(squares, "pow", 2) or _step(squares, "square")
    if len(both := _step(squares, "mul")) == 2 and both[0] is both[1]:
        squared = both
    if not squared or eps < 0:
        return None
    inside += [shifted[0], variance[0], squares]

    def source(difference: Value) -> Value | None:
        ends = _step(difference, "sub")
        return ends[0] if len(ends) == 2 and _mean(ends[1]) == (ends[0], axes) else None

    if (x := source(centred)) and x is source(squared[0]):
        inside += [v for d in (centred, squared[0]) for v in (d, _step(d, "sub")[1])]
    elif centred is not squared[0]:
        return None
    order = [*(axis for axis in range(value.ndim) if axis not in axes), *axes]
    rows = ops.transpose(x or centred, order)
    normal = ops.kernel("layer_norm", rows, axis=-len(axes), eps=eps, rms=not x)
    return ops.transpose(normal, np.argsort(order).tolist()), inside


def _group_norm(value: Value) -> Match:
    """An instance norm on maps that were reshaped to (N, groups, the rest), and then back."""
    if not (value.node and value.op == "reshape" and (normal := value.node.inputs[0]).node):
        return None
    groups = normal.node.inputs[0]
    if normal.op != "group_norm" or not groups.node or groups.op != "reshape":
        return None
    x, count = groups.node.inputs[0], normal.node.options["groups"]
    is_plain = all(
        v.data is not None and np.all(v.data == n)
        for v, n in zip(normal.node.inputs[1:], (1, 0), strict=False)
    )
    if (
        not is_plain
        or x.shape != value.shape
        or x.shape[0] != groups.shape[0]
        or x.ndim < 2
        or x.shape[1] % count
    ):
        return None
    return ops.kernel("group_norm", x, **normal.node.options), [normal]


def _attention(with_nan_rows: Callable[[Value], Value], value: Value) -> Match:
    """softmax(scale q k^T + mask) v, with the scale on either factor or on their product."""
    if not (value.node and value.op == "gemm"):
        return None
    (weights, v), inside = value.node.inputs, value.node.inputs[:1]
    if guarded := _without_nan(weights):
        weights, inside = guarded[-1], inside + guarded
    node = weights.node
    if not (node and node.op == "softmax" and not node.options.get("log")) or v.ndim < 2:
        return None
    if node.options["axis"] not in (-1, weights.ndim - 1):
        return None
    scores, mask = node.inputs[0], None
    if len(pair := _step(scores, "add")) == 2:
        inside.append(scores)
        scores, mask = pair if _unscaled(pair[0], [])[0].op == "gemm" else pair[::-1]
    scores, scale = _unscaled(scores, inside)
    if not (scores.node and scores.op == "gemm" and scores.shape == weights.shape):
        return None
    (q, first), (k, second) = (_unscaled(factor, []) for factor in scores.node.inputs)
    if min(q.ndim, k.ndim) < 2 or not math.isfinite(scale := scale * first * second):
        return None
    if mask and mask.data is not None and np.all(mask.data == 0):
        mask = None
    if mask and not guarded:
        mask = with_nan_rows(mask)
    return ops.kernel("attention", q, ops.swap(k), v, mask, scale=scale), [*inside, scores]


def _with_nan_rows(mask: Value) -> Value:
    """The softmax of a row of -inf is NaN, where the kernel gives 0 unless the mask has a NaN."""
    if _is_finite(mask):
        return mask
    tops = ops.reduce(mask, "max", range(mask.ndim)[-1:], True)
    return ops.binary("add", mask, ops.binary("mul", tops, 0))


def _is_finite(value: Value) -> bool:
    """Whether it is a finite constant, or made from integers by steps that cannot overflow."""
    room = float(np.finfo(np.float32).max)
    while (node := value.node) and "float" in value.dtype:
        if len(_step(value, "mul") or _step(value, "add") or _step(value, "sub")) == 1:
            size = abs(_number(value))
            room = room / max(size, 1) if _step(value, "mul") else room - size
        elif node.op not in VIEWS and node.options.get("function") != "cast":
            return False
        value = node.inputs[0]
    if value.data is not None:
        return bool(np.all(abs(value.data) <= room))
    return "float" not in value.dtype and room >= 2.0**64


def _without_nan(value: Value) -> list[Value]:
    """Exporters give a query that attends to nothing 0 by where(isnan(p), 0, p). Last comes p."""

    def arguments(value: Value, function: str) -> list[Value]:
        return (
            value.node.inputs
            if value.node and value.node.options.get("function") == function
            else []
        )

    if (chosen := arguments(value, "where")) and (negated := arguments(chosen[0], "equal")):
        is_nan, zero, weights = chosen
        if (
            zero.number == negated[1].number == 0
            and arguments(negated[0], "equal") == [weights] * 2
        ):
            return [is_nan, negated[0], weights]
    return []


def _unscaled(value: Value, passed: list[Value]) -> tuple[Value, float]:
    """Take constant factors off a value, and add the values on the way to `passed`."""
    factor = 1.0
    while len(reads := _step(value, "mul") or _step(value, "div")) == 1 and _number(value):
        factor *= _number(value) if _step(value, "mul") else 1 / _number(value)
        passed.append(value)
        value = reads[0]
    return value, factor
