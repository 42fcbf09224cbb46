"""Operations that rearrange, copy or fill."""

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary
from hlprims.problems.checks import axis_of
from hlprims.torch.aten.table import Call, operator


@operator("to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach")
def _same(call: Call) -> Value:
    return call.x


@operator(
    "view",
    "_unsafe_view",
    "view_as",
    "reshape",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
)
def _reshape(call: Call) -> Value:
    return ops.reshape(call.given["input"], call.shapes[0])


@operator("expand", "expand_as", "broadcast_to")
def _expand(call: Call) -> Value:
    return ops.expand(call.x, call.shapes[0])


@operator("permute")
def _permute(call: Call) -> Value:
    return ops.transpose(call.x, call.given["dims"])


@operator("transpose", "t", "mT")
def _transpose(call: Call) -> Value:
    axes = call.given.get("dim0", -1), call.given.get("dim1", -2)
    return ops.swap(call.x, *axes) if call.x.ndim > 1 else call.x


@operator("slice")
def _slice(call: Call) -> Value:
    given = call.given
    return ops.cut(call.x, given["dim"], slice(given["start"], given["end"], given["step"]))


@operator("select")
def _select(call: Call) -> Value:
    return ops.take(call.x, ops.literal(call.given["index"]), call.given["dim"])


@operator("split", "split_with_sizes", "chunk", "unbind")
def _split(call: Call) -> list[Value]:
    axis = axis_of(call.given["dim"], call.x.ndim)
    parts = ops.split(
        call.x, axis, [1 if call.name == "unbind" else shape[axis] for shape in call.shapes]
    )
    return list(map(ops.reshape, parts, call.shapes))


@operator("cat", "concat", "concatenate", "stack")
def _concat(call: Call) -> Value:
    parts, axis = [ops.cast(part, call.dtype) for part in call.given["input"]], call.given["dim"]
    return (ops.stack if call.name == "stack" else ops.concat)(parts, axis)


@operator("repeat")
def _repeat(call: Call) -> Value:
    repeats = call.given["repeats"]
    return ops.tile(ops.unsqueeze(call.x, range(len(repeats) - call.x.ndim)), repeats)


@operator("roll")
def _roll(call: Call) -> Value:
    x = call.x
    for shift, axis in zip(call.given["shifts"], call.given["dims"], strict=True):
        x = ops.concat(
            ops.split(x, axis, [x.shape[axis] - shift % x.shape[axis], shift % x.shape[axis]])[
                ::-1
            ],
            axis,
        )
    return x


@operator("pad", "constant_pad_nd")
def _pad(call: Call) -> Value:
    numbers, mode = call.given["pad"], call.given.get("mode", "constant")
    if mode != "constant" and min(numbers) < 0:
        raise UnsupportedError("it trims, and does not pad with a constant")
    pairs = [
        *zip(numbers[::2], numbers[1::2], strict=True),
        *[(0, 0)] * (call.x.ndim - len(numbers) // 2),
    ]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return ops.pad(call.x, pairs[::-1], mode, call.given["value"] or 0)


@operator("pixel_shuffle")
def _pixel_shuffle(call: Call) -> Value:
    return ops.depth_to_space(call.x, call.given["upscale_factor"], are_channels_outer=True)


@operator("embedding")
def _embedding(call: Call) -> Value:
    """A negative index is an error here, so it is moved past the end."""
    rows, indices = call.x, call.given["indices"]
    past = constant(rows.shape[0], indices.dtype)
    return ops.take(rows, ops.where(binary("less", indices, 0), past, indices), 0)


@operator("index")
def _index(call: Call) -> Value:
    """Indices for several axes, which must be adjacent, become one for those axes joined."""
    x, given = call.x, call.given["indices"]
    axes = [axis for axis, indices in enumerate(given) if indices]
    first, end = axes[0], axes[-1] + 1
    if end - first > len(axes) or any(given[axis].dtype != "int64" for axis in axes):
        raise UnsupportedError("its indices are masks, or for axes that are apart")
    joined = ops.reshape(x, (*x.shape[:first], -1, *x.shape[end:]))
    return ops.take(joined, ops.flat_indices(given[first:end], x.shape[first:end]), first)


@operator("new_zeros", "zeros_like", "new_ones", "ones_like", "new_full", "full_like")
def _full(call: Call) -> Value:
    fill = call.given.get("fill_value", "ones" in call.name)
    return ops.expand(constant(fill, call.dtype), call.shapes[0])
