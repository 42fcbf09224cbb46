"""float32 that is multiplied in int16 or int8, with a scale for each row."""

import numpy as np
import pytest
from support import BEST, X86, check, inner_loops

import hlprims as hp

ISAS = (*X86, "avx512_vnni")
ROWS, TERMS, COLUMNS = 12, 768, 32
BOUND = 3e-5 * TERMS**0.5
"""Of the error, as a share of the product of a row's norm and a column's."""


def as_gemm(a, b, precision="int16"):
    return hp.gemm(a, b, precision=precision)


def as_packed_gemm(a, b, precision="int16"):
    return hp.plan(hp.gemm, a, hp.constant(b), precision=precision)(a)


def as_conv(a, b):
    return hp.conv(a.T[None], np.ascontiguousarray(b.T[..., None]), precision="int16")[0].T


PRODUCTS = pytest.mark.parametrize("product", [as_gemm, as_packed_gemm, as_conv])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def errors(result, a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.abs(result - a @ b) / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))


@PRODUCTS
def test_the_error_is_that_of_sixteen_bits(product):
    a, b = normal(ROWS, TERMS), normal(TERMS, COLUMNS, seed=1)
    assert 4e-6 < np.sqrt(np.mean(errors(product(a, b), a, b) ** 2)) < 1.2e-5


@PRODUCTS
def test_a_row_by_itself_does_not_overflow(product):
    """Cauchy and Schwarz's bound is met when a row and a column are parallel."""
    a = normal(ROWS, TERMS)
    a[0], a[1], a[2] = 1, -3, np.sign(a[2])
    for row, count in enumerate((1, 2, 3, 700), 3):
        a[row, :count], a[row, count:] = 1 - 2 * (row % 2), 0
    # All the small terms lie just past half a step, so rounding lengthens the row the most.
    a[7], a[7, :2] = 0.5001, 32520
    b = np.ascontiguousarray(np.resize(np.concatenate([a, -a]), (COLUMNS, TERMS)).T)
    assert errors(product(a, b), a, b).max() < BOUND


def test_nor_does_a_row_of_half_a_million_terms():
    a = np.full((16, 2**19), 0.5001, np.float32)
    a[:, :2] = 32520
    y = hp.gemm(a, a.T, precision="int16")
    assert errors(y[:1, :1], a[:1], a[:1].T) < 3e-5 * 2**9.5


@PRODUCTS
def test_rows_of_any_size_leave_each_other_alone(product):
    a, b = normal(ROWS, TERMS), normal(TERMS, COLUMNS, seed=1)
    a *= np.logspace(-30, 30, ROWS, dtype=np.float32)[:, None]
    b *= np.logspace(-5, 5, COLUMNS, dtype=np.float32)
    assert errors(product(a, b), a, b).max() < 6e-5


@PRODUCTS
def test_two_scales_whose_product_is_out_of_range_still_give_a_result_within_it(product):
    for of_a, of_b in [(1e-17, 1e-17), (1e-30, 1e30), (1e30, 1e-30), (1e37, 1e-3)]:
        a, b = normal(ROWS, TERMS) * of_a, normal(TERMS, COLUMNS, seed=1) * of_b
        assert errors(product(a, b), a, b).max() < 6e-5, (of_a, of_b)


@PRODUCTS
def test_what_is_not_finite_spoils_only_its_own_results_and_zeros_stay(product):
    a, b = normal(ROWS, TERMS), normal(TERMS, COLUMNS, seed=1)
    clean = product(a, b)
    a[0, 5], a[1, -1], a[2, 0], a[3], b[9, 0], b[:, 1] = np.nan, np.inf, -np.inf, 0, np.nan, 0
    y = product(a, b)
    assert not np.isfinite(y[:3]).any() and not np.isfinite(y[:, 0]).any()
    assert not y[3, 1:].any() and not y[3:, 1].any()
    assert np.array_equal(y[4:, 2:], clean[4:, 2:])


@pytest.mark.parametrize("product", [as_gemm, as_packed_gemm])
def test_bytes_have_a_scale_for_each_row_too(product):
    a, b = normal(ROWS, TERMS), normal(TERMS, COLUMNS, seed=1)
    a *= np.logspace(-30, 30, ROWS, dtype=np.float32)[:, None]
    assert errors(product(a, b, "int8"), a, b).max() < 2e-3


LAYERS = [
    ("gemm", "13x999:999x70", {"constant_b": True, "bias": True, "post": ["relu"]}),
    ("conv", "mb1ic67ih6iw9oc70kh3sh2ph1", {"algorithm": "direct", "bias": True}),
    ("conv", "mb1ic48ih9oc24kh3ph1", {"algorithm": "winograd"}),
]


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("name", "text", "options"), LAYERS)
def test_every_target(name, text, options, isa):
    check(name, text, isa, precision="int16", **options)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("gemm", "2x20x33:2x33x17", {"transposed": "ab", "dynamic": True}),
        ("conv", "g2mb2ic66ih7oc40kh3ph1", {"layout": "plain"}),
        ("conv", "mb1ic32ih12oc16kh3sh2ph1", {"algorithm": "polyphase", "dynamic": True}),
        ("conv_backward_data", "mb1ic20ih8oc34kh4sh2ph1", {"transposed": True}),
    ],
)
def test_other_forms(name, text, options):
    check(name, text, BEST, precision="int16", **options)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_a_window_of_zeros_far_from_any_number_gives_zeros(algorithm):
    x, w = normal(1, 20, 20, 32).transpose(0, 3, 1, 2), normal(16, 32, 3, 3)
    x[:, :, 6:] = 0
    x[0, 0, 0, 0] = np.nan
    y = hp.conv(x, w, padding=1, algorithm=algorithm, precision="int16")
    assert not y[:, :, 12:].any() and np.isnan(y[0, :, :2, :2]).all()
    assert np.isfinite(y[..., 8:]).all()


def test_a_layer_that_would_gain_nothing_stays_in_float32():
    x, w = normal(1, 32, 9, 9), normal(32, 1, 3, 3)
    assert np.array_equal(hp.conv(x, w, groups=32, precision="int16"), hp.conv(x, w, groups=32))


def test_other_types_are_refused():
    a = normal(16, 16)
    with pytest.raises(TypeError, match="precision='int16' is for float32, but a is float64"):
        hp.gemm(a.astype(float), a.astype(float), precision="int16")
    with pytest.raises(ValueError, match=r"precision must be .*'int16'.*, not 'int8'"):
        hp.conv(a[None], a[..., None], precision="int8")


@pytest.mark.parametrize(
    "options", [{"precision": "int16"}, {"dtype": "uint8", "scales": "channel"}], ids=str
)
def test_a_short_last_block_of_channels_keeps_the_dot_product(options):
    knobs = hp.schedules.WinogradSchedule(2, 2, tiles=4, vectors=2, depth=48, columns=4)
    layer = ("conv", "mb1ic80ih8oc32kh3ph1", "avx512_vnni")
    loops = inner_loops(*layer, algorithm="winograd", schedule=knobs, **options)
    products = [loop for loop in loops if "vpdpwssd" in str(loop)]
    assert products and all(len(loop.instructions) < 4 * len(loop.multiplies) for loop in products)
