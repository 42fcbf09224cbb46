"""Attention, and the rotary embedding of positions."""

import math
from collections.abc import Callable, Sequence

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.kernels import Attention
from hlprims.graph.ops import binary
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import operator, standard
from hlprims.problems import guards
from hlprims.problems.checks import MAX_EXTENT, whole

Modifier = Callable[[Sequence[Value]], Sequence[Value]]
"""A subgraph. It takes the scores or the weights, and then the values around it."""


def by_head(x: Value, count: int) -> Value:
    """Return (batch, heads, tokens, features), from that or from (batch, tokens, all features)."""
    if x.ndim == 4:
        return x
    features = x.shape[2] // whole("the number of heads", count, 1)
    return ops.swap(ops.reshape(x, (*x.shape[:2], count, features)), 1, 2)


def by_token(y: Value) -> Value:
    batch, heads, tokens, features = y.shape
    return ops.reshape(ops.swap(y, 1, 2), (batch, tokens, heads * features))


def _like(y: Value, x: Value) -> Value:
    return y if x.ndim == 4 else by_token(y)


@operator("Attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int,
    outputs: Sequence[str],
) -> list[Value]:
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise ValueError("it takes both past_key and past_value, or nonpad_kv_seqlen, or none")
    q, k, v = by_head(query, q_num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    queries, past = q.shape[2], past_key.shape[2] if past_key else 0
    if past_key and past_value:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    mask = ops.cast(mask, q.dtype) if mask and "int" in mask.dtype else mask
    if mask and not guards.agree(mask.shape[-1:], k.shape[2:3]) and mask.shape[-1] < k.shape[2]:
        short = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
        is_repeated = opset < 24 and guards.equal(mask.shape[-1], 1)
        mask = ops.pad(mask, short, "edge" if is_repeated else "constant", _hidden(mask))
    is_spelled_out = softcap > 0 or any(outputs[3:]) or "float64" in (q.dtype, v.dtype)
    # The kernel's own causal mask starts from the top left.
    is_triangle = bool(is_causal) and past == 0 and not (lengths or is_spelled_out)
    keys, own, tests = ops.arange(k.shape[2]), ops.unsqueeze(ops.arange(queries, past), [1]), []
    if lengths:
        ends = ops.unsqueeze(lengths, [1, 2, 3])
        own = binary("add", own, binary("sub", ends, queries))
        tests.append(binary("less", keys, ends))
    if (ahead := 0 if is_causal else right_window_size) >= 0 and not is_triangle:
        tests.append(binary("less_equal", keys, binary("add", own, min(ahead, MAX_EXTENT))))
    if left_window_size >= 0:
        tests.append(binary("less_equal", binary("sub", own, keys), left_window_size))
    for seen in tests:
        mask = ops.where(seen, mask, constant(_hidden(mask), mask.dtype)) if mask else seen
    if not is_spelled_out:
        return [_like(ops.apply(Attention(is_triangle, scale), q, k, v, mask), query), k, v]
    stages = _stages(_scores(q, k, scale), softcap, mask)
    shown = stages[whole("qk_matmul_output_mode", qk_matmul_output_mode, 0, 3)]
    y, shown = (ops.cast(each, q.dtype) for each in (_by_group(stages[-1], v), shown))
    return [_like(y, query), k, v, shown]


def _by_group(a: Value, b: Value) -> Value:
    """Multiply matrices, where neighbouring heads of `a` share one of `b`."""
    (batch, heads, rows, terms), groups = a.shape, b.shape[1]
    wide = "float64" if a.dtype == "float64" else "float32"
    stacked = ops.reshape(ops.cast(a, wide), (batch, groups, heads // groups * rows, terms))
    return ops.reshape(ops.matmul(stacked, ops.cast(b, wide)), (batch, heads, rows, b.shape[3]))


def _scores(q: Value, k: Value, scale: float | None) -> Value:
    factor = int(q.shape[3]) ** -0.5 if scale is None else scale
    return binary("mul", _by_group(q, ops.swap(k)), factor)


def _stages(scores: Value, softcap: float, mask: Value | None) -> list[Value]:
    """Return the scores as they are, capped, masked, and as weights."""
    capped, zero = scores, constant(0, scores.dtype)
    if softcap > 0:
        capped = binary("mul", unary("tanh", binary("div", scores, softcap)), softcap)
    if not mask:
        return [scores, capped, capped, *standard("Softmax", capped)]
    if mask.dtype == "bool":
        mask = ops.where(mask, zero, constant(-math.inf, zero.dtype))
    masked = binary("add", capped, mask := ops.cast(mask, scores.dtype))
    sees_nothing = binary("equal", ops.reduce(mask, "max", [-1], True), -math.inf)
    return [scores, capped, masked, ops.where(sees_nothing, zero, *standard("Softmax", masked))]


@operator("ai.onnx.preview.FlexAttention")
def _flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    prob_mod: Modifier | None = None,
    scale: float | None = None,
    score_mod: Modifier | None = None,
    softmax_precision: int = 0,
    around: Sequence[Value],
) -> Value:
    if not (score_mod or prob_mod):
        return standard("Attention", q, k, v, scale=scale)[0]
    scores = _scores(q, k, scale)
    if softmax_precision:
        (scores,) = standard("Cast", scores, to=softmax_precision)
    (weights,) = standard("Softmax", *(score_mod([scores, *around]) if score_mod else [scores]))
    (weights,) = prob_mod([weights, *around]) if prob_mod else [weights]
    return ops.cast(_by_group(weights, v), q.dtype)


def _hidden(mask: Value) -> float:
    return False if mask.dtype == "bool" else -math.inf


@operator("RotaryEmbedding")
def _rotary_embedding(
    given: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    x = by_head(given, num_heads)
    turned = rotary_embedding_dim or x.shape[-1]
    cos, sin = (
        ops.unsqueeze(ops.take(t, positions, 0) if positions else t, [1]) for t in (cos, sin)
    )
    halves = (
        (slice(0, turned, 2), slice(1, turned, 2))
        if interleaved
        else (slice(turned // 2), slice(turned // 2, turned))
    )
    a, b = (ops.cut(x, -1, half) for half in halves)
    real = binary("sub", binary("mul", a, cos), binary("mul", b, sin))
    imaginary = binary("add", binary("mul", a, sin), binary("mul", b, cos))
    parts = [real, imaginary]
    if interleaved:
        parts = [ops.reshape(ops.stack(parts, -1), (*x.shape[:-1], turned))]
    return _like(ops.concat([*parts, ops.cut(x, -1, slice(turned, None))], -1), given)
