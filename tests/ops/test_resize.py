"""Resampling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, X86, check, integers, row

import hlprims as hp
from hlprims.problems.resize import COORDINATES, MODES

TEXTS = ["mb2ic11ih5oh13iw9ow18", "mb1ic20id3od1ih7oh7iw20ow6", "mb2ic3iw11ow33", "mb1ic17ih1oh4"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_against_the_reference(coordinates, layout, mode):
    turn = COORDINATES.index(coordinates) + LAYOUTS.index(layout)
    how = {"mode": mode, "coordinates": coordinates, "layout": layout, "dynamic": turn % 3 == 2}
    dtype = ["float32", "bfloat16", "float32", "uint8", "int8"][turn % 5]
    check("resize", TEXTS[turn % 4], X86[turn % 3], dtype=dtype, **how)


@pytest.mark.parametrize(
    ("x", "mode", "coordinates", "expected"),
    [
        ((1, 2), "linear", "half_pixel", (1, 1.25, 1.75, 2)),
        ((1, 2), "linear", "align_corners", (1, 4 / 3, 5 / 3, 2)),
        ((1, 2), "linear", "asymmetric", (1, 1.5, 2, 2)),
        ((1, 2, 3), "nearest", "half_pixel", (1, 3)),
        ((1, 2, 3), "nearest", "asymmetric", (1, 2)),
        ((1, 2, 3), "linear", "half_pixel", (2,)),
        ((1, 2, 3), "linear", "pytorch_half_pixel", (1,)),
    ],
)
def test_known_values(x, mode, coordinates, expected):
    y = hp.resize(row(*x), len(expected), mode=mode, coordinates=coordinates)
    assert_allclose(y, row(*expected), 1e-6)


def test_a_scale_sets_the_coordinates_and_not_only_the_size():
    x = row(*range(9))
    assert hp.resize(x, scale=0.6, coordinates="asymmetric").ravel().tolist() == [0, 1, 3, 5, 6]
    assert hp.resize(x, 5, coordinates="asymmetric").ravel().tolist() == [0, 1, 3, 5, 7]


def test_a_plan_keeps_its_scale_at_any_size():
    plan = hp.plan(
        hp.resize, integers(1, 2, 4, 4), scale=(2, 0.5), coordinates="asymmetric", dynamic=True
    )
    x = integers(3, 2, 5, 7)
    assert_array_equal(plan(x), x.repeat(2, 2)[..., :6:2])


def test_plain_calls_of_many_sizes():
    for size in range(3, 11):
        x = integers(1, 2, size)
        assert_array_equal(hp.resize(x, 3 * size), x.repeat(3, 2))


def test_quantised_data_keeps_its_scale():
    y = hp.resize(hp.Quantized(np.uint8([[[11, 21]]]), 0.5, 1), 4, mode="linear")
    assert (y.scale, y.zero_point, y.data.ravel().tolist()) == (0.5, 1, [11, 13, 19, 21])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either size or scale"),
        ({"size": 2, "scale": 2}, "either size or scale"),
        ({"size": 0}, "size must be at least 1, not 0"),
        ({"scale": 0.1}, "with a size of 0"),
        ({"scale": -1}, "scale must be positive"),
        ({"scale": np.nan}, "scale must be positive"),
        ({"scale": (2, 2)}, "scale must be one number or 1 of them"),
        ({"size": 2**25}, "must be at most"),
        ({"size": 2, "mode": "bilinear"}, "did you mean 'linear'"),
        ({"size": 2, "coordinates": "corners"}, "coordinates must be one of"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        hp.resize(row(1, 2, 3), **arguments)
