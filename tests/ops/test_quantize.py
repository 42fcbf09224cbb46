"""`hp.quantize` and `hp.Quantized`."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal
from support import LAYOUTS, X86, check, needs

import hlprims as hp
from hlprims.algorithms.forms.quantizing import reciprocal
from hlprims.runtime import cpu

MAKERS = {
    "Quantized": lambda scale, zero: hp.Quantized(np.ones(3, np.uint8), scale, zero),
    "quantize": lambda scale, zero: hp.quantize(np.ones(3, np.float32), scale, zero),
    "post.quantize": hp.post.quantize,
}


@pytest.mark.parametrize("isa", cpu.usable_isas())
def test_ties_go_to_even_and_the_rest_saturates(isa):
    x = np.tile(np.float32([0.5, 1.5, 2.5, -1, 300, np.nan, np.inf, -np.inf, 3e38]), 15)
    assert hp.quantize(x, 1, isa=isa).data.tolist() == [0, 2, 2, 0, 255, 0, 255, 0, 255] * 15
    signed = hp.quantize(x, 1, -5, dtype=np.int8, isa=isa).data
    assert signed.tolist() == [-5, -3, -3, -6, 127, -5, 127, -128, 127] * 15


def test_it_divides_and_does_not_multiply_by_a_reciprocal():
    scale = np.float32(0.3)
    x = (np.arange(255, dtype=np.float32) + 0.5) * scale
    assert np.any(np.rint(x * (1 / scale)) != np.rint(x / scale))
    assert_array_equal(hp.quantize(x, scale).data, np.rint(x / scale))
    one = np.ones((1, 1), np.float32)
    assert_array_equal(
        hp.gemm(one, x[None], post=[hp.post.quantize(scale)]).data[0], np.rint(x / scale)
    )


def near_every_tie(scale):
    """Return the 17 float32 around each tie, where alone a quotient's last bit matters."""
    ties = (np.arange(-256, 256, dtype=np.float32) + np.float32(0.5)) * np.float32(scale)
    return (
        (ties.view(np.int32)[:, None] + np.arange(-8, 9, dtype=np.int32)).view(np.float32).ravel()
    )


@pytest.mark.parametrize(
    ("isa", "scale", "zero_point", "dtype"),
    [
        ("avx2", 0.3, 0, np.uint8),
        ("avx2", 1.7e-17, 77, np.uint8),
        ("avx512", 47.0, -3, np.int8),
        ("avx512", 1 - 2**-24, 255, np.uint8),  # Here a quotient comes too near an edge.
        ("sse41", 0.3, 5, np.uint8),
    ],
)
def test_a_constant_scale_rounds_as_a_division_does(isa, scale, zero_point, dtype):
    needs(isa)
    others = np.float32([np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, 0, -0.0, 1e-45, -1e-30])
    x = np.concatenate([others, near_every_tie(scale), others])
    with np.errstate(over="ignore"):
        steps = np.nan_to_num(np.rint(x / np.float32(scale))).astype(float) + zero_point
    y = hp.elementwise(x, post=[hp.post.quantize(scale, zero_point, dtype)], isa=isa)
    assert_array_equal(y.data, steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))


def test_the_reciprocal_is_taken_only_where_it_rounds_alike():
    rng, refused = np.random.default_rng(0), 0
    scales = np.float32([*np.exp(rng.uniform(-40, 40, 300)), *(1 - np.arange(1, 9) * 2.0**-24)])
    for scale in map(float, scales):
        if not (parts := reciprocal(scale)):
            refused += 1
            continue
        x, (high, low) = near_every_tie(scale), map(np.float32, parts)
        fused = (x.astype(np.longdouble) * high + x * low).astype(np.float32)
        assert_array_equal(np.rint(fused), np.rint(x / np.float32(scale)))
    assert 0 < refused <= 8


def test_the_scale_comes_from_the_finite_values():
    y = hp.quantize(np.float32([-10, 500, np.inf, np.nan]))
    assert (y.scale, y.zero_point, y.data.tolist()) == (2, 5, [0, 255, 255, 5])
    w = hp.quantize(np.array([[127, -1], [-254, 4], [0, 0]], bfloat16), dtype=np.int8, axis=0)
    assert w.scale.tolist() == [1, 2, 1] and not w.zero_point.any()
    assert np.asarray(w).tolist() == [[127, -1], [-254, 4], [0, 0]]


def test_no_values_have_a_scale_of_one():
    y = hp.quantize(np.ones((0, 3), np.float32))
    assert (y.shape, y.scale, y.zero_point) == ((0, 3), 1, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", ["", "0", "1"])
def test_every_layout_and_axis(axis, layout):
    isa = X86[len(axis + layout) % 3]
    check("quantize", "3x21x5x7", isa, layout=layout, axis=axis, find_range=layout != "blocked8")


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_bad_parameters(make):
    for scale in (0, -1, np.inf, np.nan, 1e39, 1e-45):
        with pytest.raises(ValueError, match="scale must be positive and finite"):
            make(scale, 0)
    for zero_point in (-1, 256):
        with pytest.raises(ValueError, match=f"uint8 data must be from 0 to 255, not {zero_point}"):
            make(1, zero_point)
    with pytest.raises(TypeError, match="zero_point must be an int"):
        make(1, 0.5)
    with pytest.raises(ValueError, match="must be one number, unless axis"):
        make([1, 2, 3], 0)


def test_bad_data():
    with pytest.raises(TypeError, match="must be uint8 or int8, not float32"):
        hp.Quantized(np.ones(3, np.float32), 1)
    with pytest.raises(ValueError, match="axis"):
        hp.Quantized(np.ones(3, np.int8), 1, axis=1)
    with pytest.raises(TypeError, match=r"x is float64.*astype"):
        hp.quantize(np.ones(3))
    with pytest.raises(ValueError, match="a zero point needs a scale"):
        hp.quantize(np.ones(3, np.float32), zero_point=3)
