"""Sums of millions of equal terms, which one float32 accumulator would get wrong by percents."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hlprims as hp

HD, TERM = (1080, 1920), np.float32(0.7)
PIXELS, K = HD[0] * HD[1], 3_000_001
both_layouts = pytest.mark.parametrize("layout", ["plain", "channels_last"])


def filled(*shape, value=TERM, layout="plain"):
    array = np.full(shape, value, np.float32)
    return array if layout == "plain" else np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def assert_sums(found, terms, rtol=1e-5):
    assert_allclose(found, terms * np.float64(TERM), rtol=rtol)


@both_layouts
@pytest.mark.parametrize("kernel", [HD, (1079, 1920), (40, 40)])
def test_average(layout, kernel):
    assert_sums(hp.avg_pool(filled(1, 3, *HD, layout=layout), kernel), 1, rtol=1e-6)


def test_gradients_of_pooling():
    taps, shape = 6000, (1, 2, 11999)
    dy = filled(1, 2, taps)
    assert_sums(hp.avg_pool_backward(dy, shape, taps, stride=1)[..., taps - 1], 1, rtol=1e-6)
    indices = np.full(dy.shape, taps - 1)
    assert_sums(hp.max_pool_backward(dy, indices, shape, taps, stride=1).max(), taps, rtol=1e-6)


def test_pooling_with_only_its_height_free():
    plan = hp.plan(hp.avg_pool, filled(1, 2, 8, 8), 8, dynamic=["ih"])
    assert_sums(plan(filled(1, 2, 24, 8)), np.ones((1, 2, 3, 1)), rtol=1e-6)
    dy, shape = filled(1, 2, 2, 4), (1, 2, 301, 4)
    plan = hp.plan(hp.avg_pool_backward, dy, shape, (300, 1), stride=1, dynamic=["ih"])
    assert_sums(plan(filled(1, 2, 900, 4))[:, :, 299:900], 1, rtol=1e-6)


def test_gradient_of_many_boxes():
    dy = filled(20_000, 2, 7, 7)
    dx = hp.roi_pool_backward(dy, np.zeros((len(dy), 5)), (1, 2, 1, 1), method="bilinear")
    assert_sums(dx, dy[:, 0].size, rtol=1e-6)


@both_layouts
@pytest.mark.parametrize("groups", [1, 2])
def test_a_kernel_as_large_as_the_image(layout, groups):
    x, w = filled(1, 2, 300, 500, layout=layout), filled(2, 2 // groups, 300, 500, value=1)
    assert_sums(hp.conv(x, w, groups=groups), w[0].size)


def test_many_channels_forward_and_backward():
    x, w = filled(1, 200_000, 3), filled(2, 200_000, 1, value=1)
    assert_sums(hp.conv(x, w), 200_000)
    assert_sums(hp.conv_backward_data(x, w.swapaxes(0, 1).copy(), (1, 2, 3)), 200_000)


def test_a_transposed_kernel_that_outgrows_the_example():
    taps, w = 40_000, filled(1, 1, 40_000, value=1)
    plan = hp.plan(hp.conv_transpose, filled(1, 1, 2), w, padding=taps // 2, dynamic=True)
    assert_sums(plan(filled(1, 1, taps + 1), w)[..., taps // 2], taps)


@pytest.mark.slow
@both_layouts
@pytest.mark.parametrize(("groups", "algorithm"), [(1, "direct"), (1, "winograd"), (2, "direct")])
@pytest.mark.parametrize(
    ("example", "shape"),
    [((2, *HD), (2, *HD)), ((1, 8, 8), (2, *HD)), ((1, 8, 8), (60_000, 8, 8))],
    ids=["fixed", "any size", "any batch"],
)
def test_gradients_of_weights_and_bias(layout, groups, algorithm, example, shape):
    def operands(batch, height, width):
        x = filled(batch, 2, height + 2, width + 2, value=1, layout=layout)
        return x, filled(batch, 2, height, width, layout=layout)

    options = {"groups": groups, "algorithm": algorithm, "dynamic": example[1:] != shape[1:]}
    plan = hp.plan(hp.conv_backward_weights, *operands(*example), (2, 2 // groups, 3, 3), **options)
    for found in plan(*operands(*shape)):
        assert_sums(found, math.prod(shape), rtol=2e-5)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, K), (3, 1, K), (9, 20, K // 4), (1, 300, 99_999)])
@pytest.mark.parametrize("example", [None, 64], ids=["fixed", "any size"])
def test_products(m, n, k, example):
    a, b = filled(m, k), filled(k, n, value=1)
    plan = hp.plan(hp.gemm, a[:, :example].copy(), b[:example], dynamic=bool(example))
    assert_sums(plan(a, b), k)


def test_products_of_constants_and_of_blocks():
    a, b = filled(8, 1 << 19), filled(1 << 19, 16, value=1)
    assert_sums(hp.plan(hp.gemm, a, hp.constant(b))(a), len(b))
    assert_sums(hp.blocked_gemm(hp.to_blocks(a, "a", 8), hp.to_blocks(b, "b", 8)), len(b))


def test_blocks_of_any_count():
    def blocks(k):
        return hp.to_blocks(filled(8, k), "a", 8), hp.to_blocks(filled(k, 16, value=1), "b", 8)

    assert_sums(hp.plan(hp.blocked_gemm, *blocks(16), dynamic=True)(*blocks(1 << 20)), 1 << 20)


def test_a_reduction_of_any_size():
    plan = hp.plan(hp.reduce, filled(2, 8), "sum", 1, dynamic=True)
    assert_sums(plan(filled(2, K)), K, rtol=1e-6)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("example", [None, 8], ids=["fixed", "any size"])
def test_attention_to_many_keys(queries, example):
    """The last third of the keys score higher, so that what came before must be scaled down."""
    q, k, v = filled(queries, 1, value=1), filled(K, 1, value=0), filled(K, 2)
    k[-K // 3 :], v[-K // 3 :, 1] = 1, 0
    powers = np.exp(k[:, 0], dtype=np.float64)
    plan = hp.plan(hp.attention, q, k[:example], v[:example], dynamic=bool(example))
    assert_allclose(plan(q, k, v), [powers @ v / powers.sum()] * queries, rtol=1e-5)


@pytest.mark.parametrize("ratio", [0, 256])
def test_a_bin_as_large_as_the_image(ratio):
    rois, options = np.float32([[0, 1, 1, 1900, 1000], [0, 1, 1, 4, 4]]), {"sampling_ratio": ratio}
    plan = hp.plan(hp.roi_align, filled(1, 2, 8, 8), rois, 1, dynamic=True, **options)
    assert_sums(plan(filled(1, 2, *HD), rois), 1)
