"""8-bit integers and bfloat16 in convolution and GEMM."""

import pickle
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal
from support import BEST, LAYOUTS, X86, check, inner_loops, job_of, trial_of

import hlprims as hp
from hlprims.schedules.targets import TARGETS

FUSED = {"bias": True, "post": ["relu", "quantize(0.25,3)"]}
QUANTIZED = {"dtype": "uint8", "scales": "channel"}
BYTE_TARGETS, BFLOAT_TARGETS = (*X86, "avx512_vnni"), (*X86, "avx512_bf16")

SUMS = {
    "direct": ("conv", "mb1ic67ih6iw9oc70kh3ph1", {"algorithm": "direct"}),
    "winograd": ("conv", "mb1ic112ih9oc24kh3ph1", {"algorithm": "winograd"}),
    "deep winograd": ("conv", "mb1ic1824ih5oc16kh3ph1", {"algorithm": "winograd"}),
    "polyphase": ("conv", "mb1ic16ih12oc16kh5sh2ph2", {"algorithm": "polyphase"}),
    "depthwise": ("conv", "g20mb1ic20ih9oc20kh7ph3", {}),
    "long depthwise": ("conv", "g8mb1ic8ih25oc8kh25ph2", {}),
    "transposed": ("conv_backward_data", "mb1ic20ih8oc30kh4sh2ph1", {"transposed": True}),
    "tiles": ("gemm", "13x999:999x70", {"constant_b": True}),
    "dots": ("gemm", "2x999:999x70", {"transposed": "b"}),
}


def bytes_of(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def quantized_layer():
    x = hp.Quantized(bytes_of(2, 9, 9, 12).transpose(0, 3, 1, 2), 0.25, 7)
    scales = 2.0 ** -(8 + np.arange(20) % 3)
    return x, hp.Quantized(bytes_of(20, 12, 3, 3, dtype=np.int8, seed=1), scales, axis=0)


def in_float32(x, w):
    """With scales that are powers of two, a float32 layer on the real values is exact too."""
    return hp.conv(np.asarray(x), np.asarray(w), padding=1, algorithm="direct")


@pytest.mark.slow
@pytest.mark.parametrize("isa", BYTE_TARGETS)
@pytest.mark.parametrize("kind", SUMS)
def test_sums_are_exact_at_the_ends_of_the_ranges(kind, isa):
    name, text, options = SUMS[kind]
    dtype = "int8" if (len(kind) + len(isa)) % 2 else "uint8"
    trial, rng = trial_of(name, text, isa, dtype=dtype, **options), np.random.default_rng(0)
    (data, weights), ends = trial.problem.factors, (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # Mixed ends drive Winograd's transforms to their extremes, and equal ones the sums.
    for values in (ends, ends[:1], ends[1:]):
        for factors in ((-128, 127), (-128,), (127,)):
            x = rng.choice(values, data.shape).astype(dtype)
            trial.take(
                {data.name: x, weights.name: rng.choice(factors, weights.shape).astype("i1")}
            )
            assert trial.check() == 0


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["avx2", "avx512_vnni"])
@pytest.mark.parametrize("kind", SUMS)
def test_zero_points_at_the_ends_of_their_range(kind, isa):
    name, text, options = SUMS[kind]
    trial = trial_of(name, text, isa, **QUANTIZED, **options)
    data, weights = trial.problem.factors
    for value, zero_point in [(255, 0), (0, 255), (255, 255)]:
        given = {data.name: value, f"{data.name}_zero_point": zero_point, weights.name: -128}
        trial.take(
            {k: np.full_like(a, given[k]) if k in given else a for k, a in trial.arrays.items()}
        )
        assert trial.check() == 0


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["sse41", "avx512_bf16"])
@pytest.mark.parametrize("kind", [kind for kind in SUMS if kind != "deep winograd"])
def test_bfloat16_with_every_algorithm(kind, isa):
    name, text, options = SUMS[kind]
    check(name, text, isa, dtype="bfloat16", bias=True, post=["add", "relu"], **options)


@pytest.mark.parametrize("isa", ["avx2", "avx512_bf16"])
@pytest.mark.parametrize("name", ["conv_backward_data", "conv_backward_weights"])
@pytest.mark.parametrize("text", ["mb2ic19ih9oc33kh3sh2ph1", "g24mb2ic24ih9oc24kh3ph1"])
def test_bfloat16_gradients(text, name, isa):
    check(name, text, isa, dtype="bfloat16")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("mb2ic3ih15oc20kh7sh2ph3", {"isa": "avx512_vnni"}),
        ("g3mb1ic15id4oc21kd3pd1", {"isa": "avx512_vnni", "dtype": "int8", "dynamic": True}),
        ("mb1ic18iw40oc9kw3dw1pw2", {"scales": "asymmetric", "post": ["add", "gelu"]}),
    ],
)
def test_quantised_layers_in_every_layout(text, options, layout):
    check("conv", text, layout=layout, **(QUANTIZED | FUSED | options))


def test_known_sums():
    x = np.full((1, 64, 1), 255, np.uint8)
    w = np.repeat(np.int8([127, -128]), 64).reshape(2, 64, 1)
    y = hp.conv(x, w)
    assert y.dtype == np.int32 and y.ravel().tolist() == [2072640, -2088960]


def test_a_plain_sum_wraps_past_32_bits():
    a, b = np.full(70000, 255, np.uint8), np.full(70000, -128, np.int8)
    assert hp.gemm(a, b) == -70000 * 255 * 128 + 2**32


def test_padding_is_a_real_zero():
    x = hp.Quantized(np.uint8([[[10, 12, 14]]]), 0.5, 10)
    w = hp.Quantized(np.ones((1, 1, 3), np.int8), 1)
    assert hp.conv(x, w, padding=1).ravel().tolist() == [1, 3, 3]


def test_bfloat16_is_summed_in_float32_and_rounded_once():
    for count, total in [(300, 300), (259, 260), (257, 256)]:
        ones = np.ones((1, count, 1), bfloat16)
        y = hp.conv(ones, ones)
        assert y.dtype == bfloat16 and y.item() == total


def test_bfloat16_keeps_every_nan():
    ones = np.ones((3, 1, 1), bfloat16)
    bias = np.uint32([0xFFFFFFFF, 0x7F800001, 0x7F7FFFFF]).view(np.float32)
    y = hp.conv(ones[:1], ones, bias).astype(np.float32).ravel()
    assert_array_equal(y, [np.nan, np.nan, np.inf])


def test_a_quantised_layer_from_python():
    x, w = quantized_layer()
    expected = in_float32(x, w)
    assert_array_equal(hp.conv(x, w, padding=1), expected)

    y = hp.conv(x, w, padding=1, post=[hp.post.quantize(4, -3, np.int8)])
    assert (y.scale, y.zero_point, y.axis, y.dtype) == (4, -3, None, np.int8)
    assert_array_equal(y.data, np.clip(np.rint(expected / 4) - 3, -128, 127))


def test_a_plan_takes_each_calls_scale_and_pickles():
    x, w = quantized_layer()
    plan = pickle.loads(pickle.dumps(hp.plan(hp.conv, x, hp.constant(w), padding=1)))
    for given in (x, hp.Quantized(x.data[:1], 2, 200)):
        assert_array_equal(plan(given), in_float32(given, w))
    with pytest.raises(TypeError, match="x is uint8, but must be Quantized uint8"):
        plan(x.data)


def test_a_quantised_residual_may_be_the_output():
    x, w = quantized_layer()
    out = hp.Quantized(bytes_of(2, 9, 9, 20).transpose(0, 3, 1, 2), 2, 100)
    expected = np.clip(np.rint((in_float32(x, w) + np.asarray(out)) / 2) + 100, 0, 255)
    post = [hp.post.add(out), hp.post.quantize(2, 100)]
    assert hp.conv(x, w, padding=1, post=post, out=out) is out
    assert_array_equal(out.data, expected)
    with pytest.raises(ValueError, match=r"out has scale 2\.0 and zero point 100, but the result"):
        hp.conv(x, w, padding=1, post=[hp.post.quantize(3)], out=out)


def test_a_quantised_product_with_a_bias():
    a = hp.Quantized(bytes_of(2, 5, 40, dtype=np.int8), 0.5, -9)
    b = hp.Quantized(bytes_of(40, 7, dtype=np.int8), 2.0 ** -np.arange(7), axis=1)
    bias = np.arange(7, dtype=np.float32)
    assert_array_equal(hp.gemm(a, b, bias, beta=1), np.asarray(a) @ np.asarray(b) + bias)


@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_negative_depthwise_sums_take_an_integer_bias(layout):
    x, w = bytes_of(1, 20, 6, 16, dtype=np.int8), bytes_of(20, 1, 1, 1, dtype=np.int8)
    bias = np.arange(20, dtype=np.int32)
    y = hp.conv(hp.reorder(x, layout), w, bias, groups=20)
    assert_array_equal(y, x * w[:, 0].astype(np.int32) + bias[:, None, None], strict=True)


def test_no_terms_give_the_zero_point():
    a, b = hp.Quantized(bytes_of(2, 0), 1), hp.Quantized(bytes_of(0, 3, dtype=np.int8), 1)
    assert hp.gemm(a, b, post=[hp.post.quantize(1, 9)]).data.tolist() == [[9] * 3] * 2


def test_an_empty_batch():
    x, w = quantized_layer()
    y = hp.conv(hp.Quantized(x.data[:0], 1), w, post=[hp.post.quantize(2, 1)])
    assert (y.shape, y.scale, y.zero_point) == ((0, 20, 7, 7), 2, 1)


def test_pooling_and_reorder_keep_the_scale():
    x = hp.Quantized(np.uint8([[[10, 13, 200, 255]]]), 0.5, 20)
    results = {
        (13, 255): hp.max_pool(x, 2),
        (12, 228): hp.avg_pool(x, 2),
        (15, 106, 138): hp.avg_pool(x, 2, padding=1, divisor="include_padding"),
        (10, 13, 200, 255): hp.reorder(x, "blocked8"),
    }
    for expected, y in results.items():
        assert (y.scale, y.zero_point) == (0.5, 20)
        assert tuple(np.asarray(y.data).ravel()) == expected


@pytest.mark.parametrize(
    ("x", "w", "error", "message"),
    [
        ("uint8", "float32", TypeError, "mixed: x is uint8, so w must be int8, but it is float32"),
        ("uint8", "uint8", TypeError, "so w must be int8, but it is uint8"),
        ("bfloat16", "float32", TypeError, r"w must be bfloat16.*ml_dtypes\.bfloat16"),
        ("float32", "quantized", TypeError, "w must be float32, but it is Quantized int8"),
        ("quantized", "int8", TypeError, "w must be Quantized, but it is int8"),
        ("by channel", "quantized", ValueError, "x has a scale for each item along axis 1"),
        ("quantized", "by channel", ValueError, "one for each output channel, which is axis 0"),
    ],
)
def test_types_that_do_not_go_together(x, w, error, message):
    def array(kind):
        if kind in ("quantized", "by channel"):
            return hp.Quantized(array("int8"), 1, axis=1 if kind == "by channel" else None)
        return np.ones((2, 2, 2), kind)

    with pytest.raises(error, match=message):
        hp.conv(array(x), array(w))


def test_post_ops_that_cannot_be():
    x, w = quantized_layer()
    with pytest.raises(TypeError, match="post-ops work in float32, but the result is int32"):
        hp.conv(x.data, w.data, post=[hp.post.relu()])
    with pytest.raises(ValueError, match="quantize, which must be the last"):
        hp.conv(x, w, post=[hp.post.quantize(1), hp.post.relu()])


def test_a_quantised_sum_that_could_overflow_is_refused():
    a, b = (hp.Quantized(np.ones(70000, dtype), 1) for dtype in (np.uint8, np.int8))
    with pytest.raises(ValueError, match="70000 quantised products could overflow"):
        hp.gemm(a, b)


def test_winograd_is_not_taken_where_it_could_overflow():
    deep = "mb1ic8192ih28oc64kh3ph1"
    assert job_of("conv", "mb1ic128ih28oc128kh3ph1", dtype="uint8")[1].algorithm == "winograd"
    assert job_of("conv", deep, dtype="uint8")[1].algorithm == "direct"
    with pytest.raises(ValueError, match="could overflow"):
        job_of("conv", deep, algorithm="winograd", dtype="uint8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("conv", "mb1ic256ih14oc1024kh1", {}),
        ("conv", "mb1ic3ih224oc64kh7sh2ph3", {"algorithm": "direct"}),
        ("conv", "mb1ic96ih28oc144kh3sh2ph1", {"algorithm": "direct", "layout": "blocked16"}),
        ("gemm", "128x768:768x3072", {"constant_b": True}),
        ("gemm", "1x768:768x3072", {"transposed": "b"}),
    ],
)
@pytest.mark.parametrize(
    ("isa", "dtype", "instruction"),
    [
        ("avx2", "uint8", "vpmaddwd"),
        ("avx512_vnni", "uint8", "vpdpbusd"),
        ("avx512_bf16", "bfloat16", "vdpbf16ps"),
    ],
)
def test_the_inner_loop_is_dot_products(isa, dtype, instruction, name, text, options):
    loop = inner_loops(name, text, isa, dtype=dtype, **options)[0]
    assert {line.split()[0] for line in loop.multiplies} == {instruction}
    assert not loop.spills and len(loop.instructions) < 4 * len(loop.multiplies)
    assert not re.search("vpinsr|gather", str(loop))


def test_integer_winograd_uses_vnni_too():
    loop = inner_loops("conv", "mb1ic128ih28oc128kh3ph1", "avx512_vnni", dtype="uint8")[0]
    assert {line.split()[0] for line in loop.multiplies} == {"vpdpwssd"}
    assert len(loop.instructions) < 2 * len(loop.multiplies)


@pytest.mark.parametrize(
    ("dtype", "served_by"),
    [("float32", "avx512"), ("uint8", "avx512_vnni"), ("bfloat16", "avx512_bf16")],
)
def test_a_newer_target_compiles_only_its_own_types(dtype, served_by):
    _, job = job_of("conv", "mb1ic8ih4oc8kh1", "avx512_bf16", dtype=dtype)
    assert job.target == TARGETS[served_by]


def test_in_a_bundle(tmp_path):
    x, w = quantized_layer()
    plans = {
        "layer": hp.plan(hp.conv, x, hp.constant(w), padding=1, post=[hp.post.quantize(4, 9)]),
        "to_bytes": hp.plan(hp.quantize, np.asarray(x)),
    }
    bundle = hp.load(hp.build(plans, tmp_path / "small", targets=[BEST]))
    y = bundle.layer(x, w)
    assert (y.scale, y.zero_point) == (4, 9)
    assert_array_equal(y.data, np.clip(np.rint(in_float32(x, w) / 4) + 9, 0, 255))
    assert_array_equal(bundle.to_bytes(np.asarray(x)).data, hp.quantize(np.asarray(x)).data)
    assert "const int8_t *w" in (tmp_path / "small/include/small.h").read_text()
