"""RNN, GRU and LSTM, as loops. The inputs of all the steps are multiplied at once.

Where the standard is silent they follow ONNX Runtime: `clip` leaves the cell's memory alone, an
empty sequence ends in states of 0, and only the activations that have an alpha or a beta take one.
"""

from collections.abc import Callable, Sequence
from functools import partial

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.kernels import Recurrence
from hlprims.graph.kinds.memory import Slice
from hlprims.graph.ops import binary
from hlprims.graph.ops.nodes import elements_of
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import OPERATORS, operator
from hlprims.problems import dims, guards
from hlprims.problems.checks import one_of
from hlprims.problems.recurrence import FEW_WEIGHTS

Activation = Callable[[Value], Value]
Floats = Sequence[float]
Product = Callable[..., Value]
"""Multiplies rows by one direction's weights, which may be several arrays, such as bytes and their
scales."""
Cell = Callable[..., Sequence[Value]]
"""From the direction, a step's share of the input, the states and the weights, to the next states.
The first of those is the output."""

Whole = Callable[..., Value]
"""From whether it runs backwards, all the steps' shares, the first states and the weights, to the
states after each step, in one kernel."""

_DIRECTIONS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
_OPERATORS = (
    *("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu"),
    *("Softsign", "Softplus", "Affine", "ScaledTanh"),
)


def by_transposed(x: Value, weights: Value) -> Value:
    return ops.matmul(x, ops.swap(weights))


@operator("RNN")
def _rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    functions = _activations(activations, [b"Tanh"], direction, activation_alpha, activation_beta)

    def cell(way: int, given: Value, state: Value, r: Value) -> list[Value]:
        return [functions[way][0](_clipped(binary("add", by_transposed(state, r), given), clip))]

    shares = _shares(by_transposed, [w], _summed(bias))
    return _looped(x, lengths, [h], r.shape[-1], direction, layout, shares, cell, [r])


@operator("GRU")
def _gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    size, usual = r.shape[-1], [b"Sigmoid", b"Tanh"]
    functions = _activations(activations, usual, direction, activation_alpha, activation_beta)

    def cell(way: int, given: Value, state: Value, *weights: Value) -> list[Value]:
        def linear(part: int, x: Value) -> Value:
            return binary("add", by_transposed(x, weights[part]), weights[2 + part])

        (f, g), (gates, new) = functions[way], ops.split(given, 1, [2 * size, size])
        gates = f(_clipped(binary("add", linear(0, state), gates), clip))
        update, reset = ops.split(gates, 1, [size] * 2)
        recalled = (
            binary("mul", linear(1, state), reset)
            if linear_before_reset
            else linear(1, binary("mul", state, reset))
        )
        new = g(_clipped(binary("add", recalled, new), clip))
        return [binary("add", binary("mul", binary("sub", state, new), update), new)]

    bias = bias or ops.expand(constant(0, r.dtype), [r.shape[0], 6 * size])
    first, *others = ops.split(bias, 1, [3 * size, 2 * size, size])
    weights = [*ops.split(r, 1, [2 * size, size]), *others]
    if not (linear_before_reset and _is_plain(r, activations, usual, clip)):
        shares = _shares(by_transposed, [w], first)
        return _looped(x, lengths, [h], size, direction, layout, shares, cell, weights)

    def whole(is_reversed: bool, given: Value, state: Value, *weights: Value) -> Value:
        both = ops.swap(ops.concat(weights[:2], 0))
        return ops.apply(Recurrence("gru", is_reversed), given, both, state, weights[3])

    # The gates' second bias joins their first.
    shares = _shares(
        by_transposed, [w], binary("add", first, ops.pad(others[0], [(0, 0), (0, size)]))
    )
    weights[2] = ops.expand(constant(0, r.dtype), weights[2].shape)
    return _looped(x, lengths, [h], size, direction, layout, shares, cell, weights, whole)


def lstm(
    product: Product,
    x: Value,
    w: Sequence[Value],
    r: Sequence[Value],
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    hidden_size: int,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    """`w` and `r` are what `product` takes after its rows, each with the directions first."""
    usual = [b"Sigmoid", b"Tanh", b"Tanh"]
    functions = _activations(activations, usual, direction, activation_alpha, activation_beta)

    def cell(way: int, given: Value, state: Value, memory: Value, *weights: Value) -> list[Value]:
        (f, g, squashed), peeps = functions[way], weights[len(r) :]
        sums = binary("add", product(state, *weights[: len(r)]), given)
        parts = ops.split(sums, 1, [hidden_size] * 4)

        def gate(part: int, memory: Value) -> Value:
            seen = peeps and binary("add", parts[part], binary("mul", memory, peeps[part]))
            return f(_clipped(seen or parts[part], clip))

        enter = gate(0, memory)
        kept = binary("mul", binary("sub", 1, enter) if input_forget else gate(2, memory), memory)
        memory = binary("add", kept, binary("mul", enter, g(_clipped(parts[3], clip))))
        return [binary("mul", gate(1, memory), squashed(memory)), memory]

    weights = [*r, *(ops.split(peepholes, 1, [hidden_size] * 3) if peepholes else ())]
    shares = _shares(product, w, _summed(bias))
    is_plain = product is by_transposed and not (peepholes or input_forget)
    whole = _whole_lstm if is_plain and _is_plain(r[0], activations, usual, clip) else None
    return _looped(x, lengths, [h, c], hidden_size, direction, layout, shares, cell, weights, whole)


def _whole_lstm(is_reversed: bool, given: Value, state: Value, memory: Value, r: Value) -> Value:
    return ops.apply(Recurrence("lstm", is_reversed), given, ops.swap(r), state, memory)


def _is_plain(
    r: Value, activations: Sequence[bytes], usual: list[bytes], clip: float | None
) -> bool:
    """Whether one kernel can take all the steps."""
    is_usual = list(activations) in ([], usual, 2 * usual) and clip is None
    is_narrow = r.data is not None and 0 < r.data[:1].size <= FEW_WEIGHTS
    return is_usual and is_narrow and r.dtype == "float32"


@operator("LSTM")
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    *optional: Value | None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    return lstm(
        by_transposed,
        x,
        [w],
        [r],
        *optional,
        hidden_size=r.shape[-1],
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        input_forget=input_forget,
        layout=layout,
    )


def _activations(
    given: Sequence[bytes], usual: list[bytes], direction: str, alphas: Floats, betas: Floats
) -> list[list[Activation]]:
    """Return those of each direction."""
    names, ways = given or 2 * usual, len(_DIRECTIONS[one_of("direction", direction, _DIRECTIONS)])
    if len(names) not in (ways * len(usual), 2 * len(usual)):
        raise ValueError(f"it needs {ways * len(usual)} activations, not {len(names)}")
    table = {name.lower(): OPERATORS[name] for name in _OPERATORS}
    left, made = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        function = table[one_of("an activation", name.decode(errors="replace").lower(), table)]
        numbers = {
            key: each.pop(0) for key, each in left.items() if each and key in function.parameters
        }
        made.append(partial(function.function, **numbers))  # type: ignore[arg-type]
    return [made[: len(usual)], made[len(usual) :]]


def _clipped(x: Value, clip: float | None) -> Value:
    return x if clip is None else unary("clip", x, -clip, clip)


def _of(x: Value, way: int) -> Value:
    return ops.take(x, constant(way), 0)


def _summed(bias: Value | None) -> Value | None:
    """Return the input's bias plus the state's."""
    return bias and binary("add", *ops.split(bias, 1, [bias.shape[1] // 2] * 2))


def _shares(
    product: Product, w: Sequence[Value], bias: Value | None
) -> Callable[[int, Value], Value]:
    def shares(way: int, x: Value) -> Value:
        sums = product(x, *(_of(each, way) for each in w))
        return binary("add", sums, _of(bias, way)) if bias else sums

    return shares


def _looped(
    x: Value,
    lengths: Value | None,
    initial: Sequence[Value | None],
    size: int,
    direction: str,
    layout: int,
    shares: Callable[[int, Value], Value],
    cell: Cell,
    weights: Sequence[Value],
    whole: Whole | None = None,
) -> list[Value]:
    """Past its end a sequence keeps its states, so going backwards it starts where it should."""
    x, zero = ops.swap(x, 0, layout), constant(0, x.dtype)
    (steps, batch, _), ways = x.shape, _DIRECTIONS[direction]
    ends, outputs, finals = _ends(lengths, steps, batch), [], []
    if any(each.shape[0] != len(ways) for each in weights):
        raise ValueError(f"it runs {direction}, but has weights for {weights[0].shape[0]} ways")
    masks = [binary("less", ops.reshape(ops.arange(steps), [steps, 1, 1]), end) for end in ends]

    def iteration(way: int, number: int, values: Sequence[Value]) -> list[Value]:
        states, rest = values[: len(initial)], values[len(initial) :]
        step = Slice(0, steps - 1 - number if ways[way] < 0 else number, 1)
        given, *is_within = (
            ops.reshape(ops.apply(step, each), each.shape[1:]) for each in rest[: 1 + len(masks)]
        )
        new = cell(way, given, *states, *rest[1 + len(masks) :])
        if not is_within:
            return [*new, new[0]]
        pairs = zip([*new, new[0]], [*states, zero], strict=True)
        return [ops.where(is_within[0], *pair) for pair in pairs]

    for way, sign in enumerate(ways):
        first = (_of(ops.swap(each, 0, layout), way) if each else zero for each in initial)
        states = [ops.expand(each, (batch, size)) for each in first]
        given = [shares(way, x), *masks, *(_of(each, way) for each in weights)]
        if whole and not (masks or dims.stage(steps * batch)) and batch <= 1 <= steps:
            every = whole(sign < 0, given[0], *states, *given[1:])
            y, end = _of(every, 0), ops.apply(Slice(1, 0 if sign < 0 else steps - 1, 1), every)
            last = [ops.reshape(_of(end, i), (batch, size)) for i in range(len(states))]
        else:
            *last, y = ops.loop(partial(iteration, way), states, given, steps, is_reversed=sign < 0)
        outputs.append(y)
        finals.append([ops.where(binary("less", 0, ends[0]), s, zero) if ends else s for s in last])
    y = ops.transpose(ops.stack(outputs, 1), (2, 0, 1, 3) if layout else range(4))
    return [y, *(ops.stack(each, layout) for each in zip(*finals, strict=True))]


def _ends(lengths: Value | None, steps: int, batch: int) -> list[Value]:
    """Return the lengths as a column, or nothing if every sequence is known to be whole."""
    known = elements_of(lengths) if lengths else None
    if not lengths or (known is not None and all(n == steps for n in known.flat)):
        return []
    if not guards.agree(lengths.shape, [batch]):
        raise ValueError(f"it has lengths of shape {lengths.shape} for {batch} sequences")
    return [ops.reshape(ops.checked_indices(lengths, steps + 1), [batch, 1])]
