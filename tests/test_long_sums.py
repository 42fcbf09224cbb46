"""Sums of millions of equal terms, which one float32 accumulator would get wrong by percents."""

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


@both_layouts
@pytest.mark.parametrize(("groups", "algorithm"), [(1, "direct"), (1, "winograd"), (2, "direct")])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_weights_and_bias(layout, groups, algorithm, dynamic):
    x, dy = filled(2, 2, 1082, 1922, value=1, layout=layout), filled(2, 2, *HD, layout=layout)
    options = {"groups": groups, "algorithm": algorithm, "dynamic": dynamic}
    for found in hp.plan(hp.conv_backward_weights, x, dy, (2, 2 // groups, 3, 3), **options)(x, dy):
        assert_sums(found, 2 * PIXELS, rtol=2e-5)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, K), (3, 1, K), (9, 20, K // 4), (1, 300, 99_999)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_products(m, n, k, dynamic):
    a, b = filled(m, k), filled(k, n, value=1)
    assert_sums(hp.plan(hp.gemm, a, b, dynamic=dynamic)(a, b), k)


def test_products_of_constants_and_of_blocks():
    a, b = filled(8, 1 << 19), filled(1 << 19, 16, value=1)
    assert_sums(hp.plan(hp.gemm, a, hp.constant(b))(a), len(b))
    assert_sums(hp.blocked_gemm(hp.to_blocks(a, "a", 8), hp.to_blocks(b, "b", 8)), len(b))
