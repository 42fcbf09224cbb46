"""Attention, and the rotary embedding of positions."""

import math
from collections.abc import Sequence

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import Attention
from hlprims.graph.ops import binary
from hlprims.onnx.operators.table import operator
from hlprims.problems import guards
from hlprims.problems.checks import MAX_EXTENT


def _heads(x: Value, count: int) -> Value:
    """Return (batch, heads, tokens, features), from that or from (batch, tokens, all features)."""
    return x if x.ndim == 4 else ops.swap(ops.reshape(x, (*x.shape[:2], count, -1)), 1, 2)


def _like(y: Value, x: Value) -> Value:
    return y if x.ndim == 4 else ops.reshape(ops.swap(y, 1, 2), (*x.shape[:2], -1))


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
    outputs: Sequence[str],
) -> list[Value]:
    if softcap or lengths or any(outputs[3:]):
        raise UnsupportedError("softcap, nonpad_kv_seqlen and qk_matmul_output are not supported")
    q, k, v = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    past = past_key.shape[2] if past_key else 0
    if past_key and past_value:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    if mask and not guards.agree(mask.shape[-1:], k.shape[2:3]) and mask.shape[-1] < k.shape[2]:
        short = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
        mask = ops.pad(mask, short, fill=_hidden(mask))
    if (is_causal and past != 0) or max(left_window_size, right_window_size) >= 0:
        keys, own = ops.arange(k.shape[2]), ops.unsqueeze(ops.arange(q.shape[2], past), [1])
        right = 0 if is_causal else right_window_size if right_window_size >= 0 else MAX_EXTENT
        seen = binary("less_equal", keys, binary("add", own, right))
        if left_window_size >= 0:
            seen = binary(
                "and", seen, binary("less_equal", binary("sub", own, left_window_size), keys)
            )
        mask = ops.where(seen, mask, constant(_hidden(mask), mask.dtype)) if mask else seen
    y = ops.apply(Attention(bool(is_causal) and past == 0, scale), q, k, v, mask)
    return [_like(y, query), k, v]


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
    x = _heads(given, num_heads)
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
    pairs = ops.stack([real, imaginary], -1 if interleaved else -2)
    y = ops.concat(
        [ops.reshape(pairs, (*x.shape[:-1], turned)), ops.cut(x, -1, slice(turned, None))], -1
    )
    return _like(y, given)
