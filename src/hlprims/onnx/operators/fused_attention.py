"""ONNX Runtime's forms of attention, in terms of the standard's.

Queries, keys and values are (batch, heads, tokens, features) throughout.
"""

import math
from collections.abc import Sequence

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary
from hlprims.onnx.operators.attention import by_head, by_token
from hlprims.onnx.operators.table import operator, standard
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT

FILTER = -10000.0
"""What a mask adds to the score of a key that it hides, unless a node says otherwise."""


def _kept(mask: Value, batch: int, queries: int, past: int, keys: int) -> Value:
    """Return where a mask of any kind lets a query attend, in a shape that suits the scores."""
    if mask.ndim == 4:  # It is a square for the longest sequence.
        mask = ops.cut(ops.cut(mask, 2, slice(past, past + queries)), 3, slice(keys))
    if mask.ndim > 1:
        return binary("less", 0, ops.unsqueeze(mask, range(1, 5 - mask.ndim)))
    # It has each sequence's end, and then their starts, or offsets that only a GPU needs.
    count = next((n for n in (2 * batch, 3 * batch + 2) if guards.equal(mask.size, n)), batch)
    parts = ops.split(ops.cast(mask, "int64"), 0, [batch, count - batch])
    ends, starts = (ops.unsqueeze(part, [1, 2, 3]) for part in parts)
    kept = binary("less", places := ops.arange(keys), ends)
    return binary("and", kept, binary("less_equal", starts, places)) if count == 2 * batch else kept


def _attended(
    qkv: Sequence[Value],
    past: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = FILTER,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """Return the result, and all the keys and the values."""
    (batch, _, queries, _), new = qkv[0].shape, qkv[1].shape[2]
    before, dtype = past[0].shape[2] if past else 0, qkv[0].dtype
    if mask:
        kept = _kept(mask, batch, queries, before, before + new)
        terms = ops.where(kept, constant(0, dtype), constant(mask_filter_value, dtype))
        bias = binary("add", bias, terms) if bias else terms
    if bias:
        # The standard would pad one that is too short.
        keys = guards.broadcast(bias.shape[-1:], [before + new])
        bias = ops.expand(bias, (*bias.shape[:-1], *keys))
    is_causal = unidirectional and (queries == new or queries > 1)
    y, k, v, *_ = standard("Attention", *qkv, bias, *past, is_causal=is_causal, scale=scale or None)
    return [by_token(y), k, v]


def self_attention(
    packed: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    heads: int,
    widths: Sequence[int] = (),
    **options: float,
) -> list[Value]:
    """Return Attention's outputs from its projection, which has queries, keys and values."""
    qkv = [by_head(x, heads) for x in ops.split(packed, 2, widths or [packed.shape[2] // 3] * 3)]
    pair = [ops.reshape(x, past.shape[1:]) for x in ops.split(past, 0, [1, 1])] if past else []
    y, k, v = _attended(qkv, pair, mask, bias, **options)  # type: ignore[arg-type]
    return [y, ops.stack([k, v], 0)] if k.shape == v.shape else [y]


@operator("com.microsoft.Attention")
def _attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("do_rotary and past_present_share_buffer are for GPUs")
    packed = ops.matmul(x, weights)
    return self_attention(
        binary("add", packed, bias) if bias else packed,
        *(mask, past, attention_bias, num_heads, qkv_hidden_sizes),
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@operator("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTER,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """Keys and values of four axes come from a cache, and so have had their bias."""
    if past_length or cache_indirection:
        raise UnsupportedError("it takes no past_sequence_length and no cache_indirection")
    qkv = [part for x in filter(None, (query, key, value)) for part in _unpacked(x)]
    if len(qkv) != 3 or bool(past_key) != bool(past_value):
        raise ValueError("its keys or its values are missing")
    if bias:
        width = qkv[0].shape[2]
        terms = ops.split(bias, 0, [width, width, bias.size - 2 * width])
        qkv = [x if x.ndim == 4 else binary("add", x, b) for x, b in zip(qkv, terms, strict=True)]
    return _attended(
        [by_head(x, num_heads) for x in qkv],
        list(filter(None, (past_key, past_value))),
        *(mask, attention_bias),
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def _unpacked(x: Value) -> list[Value]:
    """Five axes are (batch, tokens, heads, the parts, features)."""
    if x.ndim != 5:
        return [x]
    batch, tokens, heads, count, features = x.shape
    return [ops.reshape(p, (batch, tokens, heads * features)) for p in ops.split(x, 3, [1] * count)]


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    options = {"interleaved": interleaved, "rotary_embedding_dim": 2 * cos.shape[1]}
    return standard("RotaryEmbedding", x, cos, sin, positions, **options)[0]


def _from(start: Value, count: int) -> Value:
    """Return a row of consecutive positions for each start."""
    return binary("add", ops.reshape(start, (start.size, 1)), ops.arange(count))


@operator("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    """A single position is that of the first token. No kernel of ONNX Runtime's reads `scale`."""
    if is_packed_batching:
        raise UnsupportedError("its batches are packed")
    if rotary_embedding_dim:
        cos, sin = (ops.cut(table, 1, slice(rotary_embedding_dim // 2)) for table in (cos, sin))
    heads = x if x.ndim == 4 else by_head(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    positions = positions if positions.ndim == 2 else _from(positions, heads.shape[2])
    if not guards.agree(positions.shape[1:], heads.shape[2:3]):
        raise ValueError(f"it has {positions.shape[1]} positions for {heads.shape[2]} tokens")
    y = _rotated(heads, positions, cos, sin, interleaved)
    return y if x.ndim == 4 else by_token(y)


@operator("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> list[Value]:
    """Each sequence's new tokens end at its last place, except in a prompt, where padding does."""
    if any(others):
        raise UnsupportedError("it takes no scales of a cache, weights of norms or query_seqlens")
    if key and value:
        q, k, v = by_head(query, num_heads), *(by_head(x, kv_num_heads) for x in (key, value))
    else:
        counts = num_heads, kv_num_heads, kv_num_heads
        q, k, v = ops.split(by_head(query, sum(counts)), 1, counts)
    (batch, _, tokens, _), total = q.shape, ops.size_in(total_length, 0, MAX_EXTENT)
    if not guards.agree(k.shape[2:3], [tokens]):
        raise UnsupportedError(f"it has {tokens} queries and {k.shape[2]} new keys")
    last = ops.reshape(ops.cast(last_places, "int64"), (batch, 1))
    # Looking up where the new tokens start checks that the cache has all those before them.
    room = dims.minimum(past_key.shape[2] if past_key else 0, total - tokens)
    starts = binary("maximum", binary("sub", last, tokens - 1), 0)
    starts = ops.take(ops.arange(dims.maximum(room + 1, 0)), starts, 0)
    places = _from(starts, tokens)
    if do_rotary:
        if not (cos and sin):
            raise ValueError("do_rotary needs the tables of cosines and sines")
        turns = _as_given(positions, total - tokens) if positions else places
        q, k = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (q, k))
    if past_key and past_value and guards.equal(batch, 1):
        # With its start as a size, a single sequence's cache is copied only once.
        start = dims.maximum(dims.minimum(ops.size_in(last_places) + 1 - tokens, room), 0)
        present = _spliced(past_key, k, start, total), _spliced(past_value, v, start, total)
    else:
        present = _appended(past_key, k, starts, total), _appended(past_value, v, starts, total)
    k, v = (ops.split(x, 2, [total, x.shape[2] - total])[0] for x in present)

    keys, own = ops.arange(total), ops.unsqueeze(places, [1, 3])
    last = ops.unsqueeze(last, [1, 3])
    mask = binary("less_equal", keys, binary("minimum", own, last) if causal else last)
    if local_window_size >= 0:
        mask = binary("and", mask, binary("less", binary("sub", own, local_window_size), keys))
    if bias or sinks or smooth_softmax == 1:
        terms = ops.cut(bias, 3, slice(total)) if bias else constant(0, q.dtype)
        mask = ops.where(mask, terms, constant(-math.inf, q.dtype))
    if sinks or smooth_softmax == 1:
        # A sink is one more key, whose score is given and whose value is 0.
        k, v = (ops.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
        score = ops.reshape(sinks, (num_heads, 1, 1)) if sinks else constant(0, q.dtype)
        parts = ((mask, total), (score, 1))
        mask = ops.concat([ops.expand(x, (*q.shape[:3], count)) for x, count in parts], 3)
    y, *_ = standard("Attention", q, k, v, mask, scale=scale or None, softcap=softcap)
    return [by_token(y), *present]


def _as_given(positions: Value, past: int) -> Value:
    """In a prompt, which has no past, ONNX Runtime counts on from the very first position."""
    first = ops.cut(ops.reshape(positions, [positions.size]), 0, slice(1))
    # As a float, this is a question for a kernel, and one plan serves both answers.
    is_prompt = binary("equal", ops.cast(ops.literal(past), "float32"), 0)
    return ops.where(is_prompt, _from(first, positions.shape[1]), positions)


def _spliced(past: Value, new: Value, start: int, total: int) -> Value:
    (batch, heads, tokens, width), old = new.shape, past.shape[2]
    rest = dims.maximum(total, old) - start - tokens
    blank = ops.expand(constant(0, new.dtype), (batch, heads, rest, width))
    return ops.concat([ops.split(past, 2, [start, old - start])[0], new, blank], 2)


def _appended(past: Value | None, new: Value, starts: Value, total: int) -> Value:
    """Return a cache with each sequence's new tokens at its start, and zeros after them."""
    (batch, heads, tokens, width), old = new.shape, past.shape[2] if past else 0
    blank = ops.expand(constant(0, new.dtype), (batch, heads, 1, width))
    rows = ops.concat([*filter(None, [past]), new, blank], 2)
    places, starts = ops.arange(dims.maximum(total, old)), ops.unsqueeze(starts, [1])
    later = binary("add", binary("minimum", binary("sub", places, starts), tokens), old)
    sources = ops.where(binary("less", places, starts), places, later)
    firsts = ops.reshape(ops.arange(batch * heads, 0, rows.shape[2]), (batch, heads, 1))
    flat = ops.reshape(rows, (math.prod(rows.shape[:3]), width))
    return ops.take(flat, binary("add", sources, firsts), 0)
