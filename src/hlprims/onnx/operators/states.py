"""The layers of decoders that carry a state of one size, in place of a cache that grows."""

from collections.abc import Sequence

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.memory import Slice
from hlprims.graph.ops import binary, cast
from hlprims.onnx.operators.table import operator
from hlprims.problems import guards
from hlprims.problems.checks import one_of, whole

_RULES = ("linear", "gated", "delta", "gated_delta")


@operator("CausalConvWithState")
def _causal_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    batch, channels, length = x.shape
    shape = batch, channels, (w.shape[-1] - 1) * whole("dilation", dilation, 1)
    whole_run = ops.concat([_state(past, shape, x.dtype), x], 2)
    present = ops.cut(whole_run, 2, slice(length, None))
    if not length:
        return [x, present]
    y = ops.convolve(whole_run, w, bias, groups=channels, dilation=dilation, padding=0)
    is_plain = one_of("activation", activation, ("none", "silu", "swish")) == "none"
    return [y if is_plain else ops.unary("swish", y), present]


@operator("LinearAttention")
def _linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 0,
    scale: float = 0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: Sequence[str],
) -> list[Value]:
    """A loop over the tokens. Each head's state is a matrix, from keys to values."""
    rule = one_of("update_rule", update_rule, _RULES)
    if ("gated" in rule, "delta" in rule) != (bool(decay), bool(beta)):
        raise ValueError(f"a gated rule takes a decay and a delta rule a beta, and it is {rule!r}")
    (batch, tokens, _), heads = query.shape, v_num_heads or kv_num_heads
    keys, values = key.shape[2] // kv_num_heads, value.shape[2] // heads
    readers, has_history = q_num_heads // kv_num_heads, any(outputs[2:])

    def by_head(x: Value, count: int, *shape: int) -> Value:
        """Return (tokens, batch, heads, *shape), where neighbouring heads may share one."""
        given = ops.reshape(ops.swap(cast(x, "float32"), 0, 1), (tokens, batch, count, 1, *shape))
        repeated = ops.expand(given, (tokens, batch, count, heads // count, *shape))
        return ops.reshape(repeated, (tokens, batch, heads, *shape))

    def iteration(number: int, given: Sequence[Value]) -> list[Value]:
        state = given[0]
        q, k, v, *gates = (
            ops.reshape(ops.apply(Slice(0, number, 1), each), each.shape[1:]) for each in given[1:]
        )
        state = binary("mul", state, gates[0]) if decay else state
        v = binary("mul", binary("sub", v, ops.matmul(k, state)), gates[-1]) if beta else v
        state = binary("add", state, binary("mul", ops.swap(k), v))
        return [state, ops.matmul(q, state), *[state] * has_history]

    first = _state(past, (batch, heads, keys, values), query.dtype)
    shape = (batch, tokens, heads * readers * values)
    if not tokens:
        history = ops.expand(constant(0, first.dtype), (batch, 0, *first.shape[1:]))
        return [ops.expand(constant(0, query.dtype), shape), first, history]
    given = [by_head(query, kv_num_heads, readers, keys), by_head(key, kv_num_heads, 1, keys)]
    given.append(by_head(value, heads, 1, values))
    if decay:
        given.append(ops.unary("exp", by_head(decay, heads, decay.shape[2] // heads, 1)))
    if beta:
        given.append(by_head(beta, beta.shape[2], 1, 1))
    last, sums, *states = ops.loop(iteration, [cast(first, "float32")], given, tokens)
    y = ops.reshape(ops.swap(binary("mul", sums, scale or int(keys) ** -0.5), 0, 1), shape)
    kept = [last, *(ops.swap(each, 0, 1) for each in states)]
    return [cast(y, query.dtype), *(cast(each, first.dtype) for each in kept)]


def _state(past: Value | None, shape: Sequence[int], dtype: str) -> Value:
    if past and not guards.agree(past.shape, shape):
        raise ValueError(f"its past state has shape {past.shape}, and not {tuple(shape)}")
    return past or ops.expand(constant(0, dtype), shape)
