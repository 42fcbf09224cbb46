"""Each of the graph's passes alone, and the plan of memory. Nothing here is compiled."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import integers

from hlprims.engine import arena
from hlprims.engine.arrays import Quantized
from hlprims.graph import activations, folding, fusion, ops, patterns, precision, quantization
from hlprims.graph.ir import Graph, Value, constant
from hlprims.graph.kinds.kernels import Attention, Conv, LayerNorm, MaxPool, Softmax
from hlprims.graph.lowering import Jobs, lower
from hlprims.graph.ops import binary, unary
from hlprims.graph.ops.effects import collecting_effects
from hlprims.graph.simplify import simplify
from hlprims.onnx.operators import OPERATORS
from hlprims.problems import guards

W = integers(8, 8, 3, 3)


@pytest.fixture
def x():
    return Value((1, 8, 6, 6), "float32")


def conv(x, w=None, padding=1):
    return ops.convolve(x, w or constant(W), None, stride=1, dilation=1, groups=1, padding=padding)


def after(step, *outputs):
    """Return each node as its op, or its post-ops if it is just those."""
    graph = Graph([], outputs)
    step(graph)
    names = (
        [type(node.op).__name__.lower(), *(link.name for link in node.chain)]
        for _, node in graph.nodes()
    )
    return [" ".join(each).removeprefix("elementwise ") for each in names]


def gelu(x, root=2**0.5):
    return binary(
        "mul", binary("mul", x, binary("add", ops.pointwise("erf", binary("div", x, root)), 1)), 0.5
    )


def test_activations_are_recognised_by_their_values(x):
    hard = binary("div", binary("mul", x, unary("clip", binary("add", x, 3), 0, 6)), 6)
    swish = binary("mul", unary("sigmoid", x), x)
    assert after(activations.recognise, gelu(x), hard, swish) == ["gelu", "hardswish", "swish"]
    assert "gelu" not in after(activations.recognise, gelu(x, 1.414))


@pytest.mark.parametrize(
    "guarded",
    [
        lambda x: unary("clip", unary("sigmoid", x), 1e-6, 1 - 1e-6),
        lambda x: binary("add", binary("mul", unary("sigmoid", x), x), 1e-10),
        lambda x: binary("mul", unary("sigmoid", unary("clip", x, -15, 15)), x),
        lambda x: unary("swish", binary("div", unary("round", binary("mul", x, 1e6)), 1e6)),
    ],
)
def test_a_guard_on_an_activation_is_kept(x, guarded):
    kept = after(activations.recognise, guarded(x))
    assert {"clip", "add", "round"} & {*kept}


def test_a_step_that_another_reads_is_kept(x):
    gate = unary("sigmoid", x)
    assert after(activations.recognise, binary("mul", gate, x), gate) == ["sigmoid", "mul"]


@pytest.mark.parametrize("mean_axes", [[3], [2]])
def test_a_layer_norm_needs_both_means_on_one_axis(x, mean_axes):
    centred = binary("sub", x, ops.reduce(x, "mean", mean_axes, True))
    variance = ops.reduce(binary("pow", centred, 2), "mean", [3], True)
    y = binary("div", centred, unary("sqrt", binary("add", variance, 1e-5)))
    after(patterns.recognise, y)
    assert y.op == LayerNorm(-1, np.float32(1e-5), rms=mean_axes != [3])


@pytest.mark.parametrize(("axis", "expected"), [(-1, "attention"), (-2, "gemm")])
def test_attention_is_a_softmax_over_the_keys(x, axis, expected):
    scores = binary("div", ops.matmul(binary("mul", x, 3), ops.swap(x)), 4)
    y = ops.matmul(ops.apply(Softmax(axis), scores), x)
    assert after(patterns.recognise, y)[-1] == expected
    assert expected == "gemm" or y.op == Attention(scale=0.75)


def test_attention_takes_in_its_guard_against_nan(x):
    weights = ops.apply(Softmax(-1), ops.matmul(x, ops.swap(x)))
    is_nan = ops.logical_not(binary("equal", weights, weights))
    y = ops.matmul(ops.where(is_nan, constant(0, np.float32), weights), x)
    assert after(patterns.recognise, y) == ["attention"]


@pytest.mark.parametrize(("fill", "expected"), [(0, ["conv"]), (1, ["concat", "concat", "conv"])])
def test_a_pad_of_zeros_folds_into_a_convolution(x, fill, expected):
    y = conv(ops.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)], fill=fill))
    assert after(folding.fold_pads, y) == expected
    assert y.op.padding == (1 if fill else [(2, 3), (1, 2)])


@pytest.mark.parametrize("fill", [0, -math.inf])
def test_a_maximum_takes_only_a_pad_that_never_wins(x, fill):
    y = ops.apply(MaxPool(3), ops.pad(x, [(0, 0)] * 3 + [(1, 1)], fill=fill))
    assert len(after(folding.fold_pads, y)) == (1 if fill else 2)


def test_a_batch_norm_folds_into_the_weights(x):
    weight, bias, mean = (integers(8, seed=seed) for seed in range(3))
    y = ops.batch_norm(conv(x), *map(constant, (weight, bias, mean, np.full(8, 3, np.float32))), 1)
    assert after(folding.fold_affine, y) == ["conv"]
    assert_array_equal(y.node.inputs[1].data, W * weight[:, None, None, None] / 2)
    assert_array_equal(y.node.inputs[2].data, bias - mean * weight / 2)


def test_only_a_finite_factor_for_each_channel_is_folded(x):
    columns, infinite = (
        binary("mul", conv(x), constant(integers(6))),
        binary("mul", conv(x), math.inf),
    )
    assert after(folding.fold_affine, columns, infinite) == ["conv", "mul"] * 2


def test_chains_fuse_unless_a_step_is_read_twice(x):
    first = unary("relu", conv(x))
    y = unary("tanh", binary("add", first, conv(first)))
    gated = unary("abs", binary("mul", y, ops.reduce(y, "mean", [2, 3], True)))
    assert after(fusion.fuse, gated) == ["conv relu", "conv add tanh", "reduce", "mul abs"]


def test_a_diamond_of_any_types_fuses_into_its_layer(x):
    y = conv(x)
    wave, is_low = ops.pointwise("sin", y), binary("less", y, x)
    chosen = ops.where(is_low, binary("sub", unary("exp", x), wave), unary("relu", y))
    (fused,) = after(fusion.fuse, ops.cast(chosen, "int32"))
    assert fused.startswith("conv ")
    assert {*fused.split()} - {"load"} == {
        "conv",
        "sin",
        "less",
        "exp",
        "sub",
        "relu",
        "where",
        "cast",
    }


def test_a_quantised_model_stays_in_bytes(x):
    def pair(value):
        return ops.dequantize(ops.quantize(value, 0.5, -3, "int8"), 0.5, -3)

    weights = constant(W)
    weights.bytes = Quantized(W.astype(np.int8), 1.0)
    pooled = pair(ops.apply(MaxPool(2), pair(conv(pair(x), weights))))
    graph = Graph([x], [pair(conv(pooled, weights))])
    quantization.keep_bytes(graph)
    layers = [v.node for v in graph.values() if isinstance(v.op, Conv | MaxPool)]
    assert [(n.inputs[0].dtype, n.inputs[0].scale) for n in layers] == [("uint8", (0.5, 125))] * 3
    assert layers[0].inputs[1].dtype == "int8"


def test_bfloat16_is_cast_once_at_each_end(x):
    graph = Graph([x], [conv(unary("relu", conv(x)))])
    precision.narrow(graph)
    assert [value.dtype for value in graph.values()] == ["bfloat16"] * 4 + ["float32"]


@pytest.mark.parametrize("operator", ["GridSample", "MaxRoiPool", "NonMaxSuppression"])
def test_bfloat16_spares_coordinates(operator):
    maps, x = Value((1, 2, 4, 4), "float32"), Value((2, 6), "float32")
    product = ops.matmul(x, constant(integers(6, 10)))
    points, limits = ops.binary("add", product, 300), [constant(3), constant(0.5, "float32")]
    inputs, options = {
        "GridSample": ([maps, ops.reshape(points, (1, 2, 5, 2))], {}),
        "MaxRoiPool": ([maps, ops.reshape(points, (4, 5))], {"pooled_shape": (2, 2)}),
        "NonMaxSuppression": (
            [ops.reshape(points, (1, 5, 4)), constant(integers(1, 1, 5)), *limits],
            {},
        ),
    }[operator]
    with guards.Guards().recording(), collecting_effects() as effects:
        precision.narrow(Graph([maps, x], OPERATORS[operator](inputs, options), effects))
    assert product.dtype == points.dtype == "float32"


def test_bfloat16_spares_angles(x):
    angles = ops.matmul(x, constant(integers(6, 6)))
    precision.narrow(Graph([x], [ops.pointwise("cos", ops.concat([angles, angles], 3))]))
    assert angles.dtype == angles.node.inputs[0].dtype == "float32"


def steps_of(x, *outputs):
    return lower(simplify(Graph([x], outputs)), Jobs(), [(0, 2, 3, 1)], [None] * len(outputs))


def test_splitting_and_joining_copy_nothing(x):
    first, second = ops.split(conv(x, constant(integers(16, 8, 3, 3))), 1, [8, 8])
    program = steps_of(x, ops.concat([conv(first), conv(second)], 1))
    assert [step.label.recipe.primitive for step in program.steps] == ["conv"] * 3


def test_every_sum_of_a_chain_takes_its_residuals_place(x):
    y = conv(x)
    for _ in range(4):
        y = binary("add", conv(conv(y)), y)
    sums = steps_of(x, y).steps[::2]
    assert len({step.operands[-1].block for step in sums}) == 1


def test_deeply_nested_concatenations():
    x = y = Value((1, 1, 1, 2), "float32")
    for _ in range(600):
        y = ops.concat([y, x], 3)
    assert len(steps_of(x, y).steps) < 700


def test_blocks_that_are_alive_together_never_overlap(x):
    rng, values = np.random.default_rng(0), [conv(x)]
    for _ in range(40):
        a, b = rng.choice(values[-5:], 2)
        values.append(
            binary("add", conv(a), b)
            if rng.random() < 0.7
            else conv(ops.concat([a, b], 1), constant(integers(8, 16, 3, 3)))
        )
    program = steps_of(x, values[-1])
    uses = [{o.block for o in step.operands if o.block.is_in_arena} for step in program.steps]
    starts = {}
    for block, lower_ones in arena.ordered(program).items():
        starts[block] = max((starts[each] + each.nbytes for each in lower_ones), default=0)
    for time in range(len(uses)):
        alive = set().union(*uses[: time + 1]) & set().union(*uses[time:])
        for a, b in itertools.pairwise(sorted(alive, key=starts.get)):
            assert starts[a] + a.nbytes <= starts[b]
    assert max(starts[b] + b.nbytes for b in starts) < sum(block.nbytes for block in starts) / 2
