"""Direct convolution against the reference, and against cases worked by hand."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import (
    BEST_FLOAT32,
    LAYOUTS,
    X86,
    check,
    inner_loops,
    integers,
    nans,
    needs,
    row,
)

import hlprims as hp
from hlprims.schedules import ConvSchedule, PlanarSchedule

PROBLEMS = [
    "mb2ic16ih9iw20oc32kh3ph1",
    "mb1ic3ih21oc20kh7sh2ph3",
    "mb2ic20ih5oc48kh1",
    "mb1ic24ih9oc40kh1sh2",
    "mb3ic9iw50oc17kw4dw1pw5",
    "mb1ic10id4ih5iw7oc16kd2kh3kw3sd2sh1pd1",
    "g3mb2ic12ih6oc30kh3ph1",
    "g2mb1ic32ih7oc64kh3sh2ph1",
    "mb1ic8ih3oc8kh2ph4",
    "mb1ic8ih8oh3oc24kh3sh2ph0",
    "mb1ic40iw1100oc24kw3pw1",
    "mb1ic8ih4iw30oc16kh3kw11ph1pw5",
]


@pytest.mark.parametrize(("index", "layout"), list(np.ndindex(len(PROBLEMS), 4)))
def test_problems(index, layout):
    """Each problem meets every layout and target, and each layout every target and schedule."""
    isa, schedule = X86[(index + layout) % 3], [None, "source"][(index + layout // 2) % 2]
    options = {"bias": index % 3 != 2, "post": [[], ["add", "relu"]][index // 2 % 2]}
    options |= {"layout": LAYOUTS[layout], "schedule": schedule, "algorithm": "direct"}
    assert check("conv", PROBLEMS[index], isa, **options) == 0


@pytest.mark.parametrize(("width", "channels"), [(1, 7), (3, 15), (4, 16), (5, 17), (17, 40)])
def test_sizes_around_a_tile(width, channels):
    tile = ConvSchedule(pixels=4, vectors=2, depth=4, unroll=3, rows=2, skip_columns=True)
    assert check("conv", f"ic5ih3iw{width}oc{channels}kh3ph1", "avx2", schedule=tile) == 0


@pytest.mark.parametrize(
    ("layout", "schedule"),
    [
        ("blocked16", ConvSchedule(2, 3, columns=2, span=2, channels_outer=True, copy_input=True)),
        ("blocked8", ConvSchedule(5, 1, depth=7, columns=1, rows=100, skip_columns=True)),
        ("plain", ConvSchedule(6, 2, columns=1)),
        ("plain", PlanarSchedule(vectors=1, channels=5, unroll=3, columns=2, span=3)),
    ],
)
def test_knobs_of_the_users_own(layout, schedule):
    assert check("conv", "ic11ih5iw19oc52kh3ph1", layout=layout, schedule=schedule) == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConvSchedule(pixels=14, vectors=4), r"61 vector registers, but \w+ has (16|32)"),
        (lambda: ConvSchedule(pixels=0, vectors=1), "pixels must be at least 1"),
        (lambda: ConvSchedule(2, 2, unroll=1000), "unroll must be at most 16"),
        (lambda: "sorce", "did you mean 'source'"),
    ],
)
def test_impossible_knobs_name_their_limit(make, message):
    with pytest.raises(ValueError, match=message):
        hp.conv(integers(1, 8, 9), integers(8, 8, 3), schedule=make())


def test_the_generic_target_runs_the_same_nests():
    assert check("conv", PROBLEMS[0], "generic", algorithm="direct", post=["relu"]) == 0


def test_a_first_layer_can_change_layout():
    assert check("conv", PROBLEMS[1], layout="plain", to="blocked8") == 0


@pytest.mark.parametrize(
    ("x", "w", "options", "expected"),
    [
        ((1, 2, 3, 4), (1, 10), {"dilation": 2}, (31, 42)),
        ((1, 2, 3, 4), (1, 10), {"padding": "same"}, (21, 32, 43, 4)),
        ((1, 2, 3, 4), (1, 10), {"padding": "same_lower"}, (10, 21, 32, 43)),
        ((1, 2, 3, 4), (1, 10, 100), {"stride": 2, "padding": "same"}, (321, 43)),
        (range(1, 9), (1,), {"stride": 4, "padding": "same"}, (1, 5)),
        ((1, 2, 3, 4), (1, 10), {"padding": [(2, 0)]}, (0, 10, 21, 32, 43)),
        ((1, 2), (1,), {"padding": 2}, (0, 0, 1, 2, 0, 0)),
    ],
)
def test_cases_by_hand(x, w, options, expected):
    out = nans(1, 1, len(expected))
    assert hp.conv(row(*x), row(*w), **options, out=out) is out
    assert_array_equal(out, row(*expected))


def test_groups_by_hand():
    x, w = row(1, 10).reshape(1, 2, 1), row(1, 2, 3, 4).reshape(4, 1, 1)
    assert_array_equal(hp.conv(x, w, groups=2).ravel(), [1, 2, 30, 40])


@pytest.mark.parametrize("size", range(1, 18))
def test_identity_touches_nothing_outside_out(size):
    channels, width = size, size * 5 % 17 + 1
    layout = LAYOUTS[size % 2]
    x = integers(2, channels, width)
    memory = np.full(x.size + 64, 99, np.float32)
    out = memory[31 : 31 + x.size].reshape(x.shape)
    if layout == "channels_last":
        x, out = (a.reshape(2, width, channels).transpose(0, 2, 1) for a in (x, out))
    hp.conv(x, np.eye(channels, dtype=np.float32)[..., None], out=out)
    assert_array_equal(out, x)
    assert (memory[:31] == 99).all() and (memory[31 + x.size :] == 99).all()


def test_nan_reaches_only_the_windows_that_hold_it():
    x = np.ones((1, 8, 6, 20), np.float32)
    x[0, 3, 0, 19] = np.nan
    y = hp.conv(x, np.ones((16, 8, 3, 3), np.float32), padding=1, algorithm="direct")
    expected = np.zeros(y.shape, bool)
    expected[..., :2, 18:] = True
    assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize(("isa", "bits"), [("sse41", 128), ("avx2", 256), ("avx512", 512)])
@pytest.mark.parametrize("layout", ["channels_last", "plain"])
def test_inner_loops_use_whole_vectors(isa, bits, layout):
    loops = inner_loops("conv", "ic64ih24oc64kh1", isa, layout=layout, post=["relu"])
    assert len(loops[0].multiplies) >= 8
    assert loops[0].widths == {bits}
    assert ("fmadd" in str(loops[0])) == (isa != "sse41")
    assert isa == "sse41" or loops[0].spills == 0


@pytest.mark.parametrize("isa", X86)
def test_isa_argument(isa):
    needs(isa)
    plan = hp.plan(hp.conv, row(1, 2, 3), hp.constant(row(1, 10)), isa=isa)
    assert f"target:    {isa}" in str(plan)
    assert_array_equal(plan(row(1, 2, 3)), row(21, 32))


def test_the_best_isa_is_the_default():
    assert f"target:    {BEST_FLOAT32}\n" in str(hp.plan(hp.conv, row(1, 2, 3), row(1, 10)))


X, W = integers(1, 4, 6, 6), integers(8, 4, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X.astype(np.float64), W), {}, TypeError, r"x is float64.*astype\(np.float32\)"),
        ((X, W.astype(np.int32)), {}, TypeError, "w must be float32, but it is int32"),
        ((None, W), {}, TypeError, "x must be an array"),
        ((X[0, 0], W), {}, ValueError, "x must have shape"),
        ((X, W[0]), {}, ValueError, "w must have shape"),
        ((X, W[:, :3]), {}, ValueError, "x has 4 channels"),
        ((X, W[:7, :2]), {"groups": 2}, ValueError, "groups=2 must divide the 7 output"),
        ((X, W, integers(7)), {}, ValueError, r"bias must have shape \(8,\)"),
        ((X, W), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((X, W), {"stride": 1.0}, TypeError, "stride must be an int"),
        ((X, W), {"stride": (1, 1, 1)}, ValueError, "each of the 2 spatial axes"),
        ((X, W), {"padding": -1}, ValueError, "padding must be at least 0"),
        ((X, W), {"padding": "full"}, ValueError, "padding must be one of"),
        ((X, W), {"padding": 10**9}, ValueError, "must be at most"),
        ((X, W), {"dilation": 3}, ValueError, "the window covers 7 cells along h"),
        ((X[..., :0], W), {}, ValueError, "the input is empty along w"),
        ((X, W), {"algorithm": "fft"}, ValueError, "algorithm must be one of"),
        ((X, W), {"isa": "sparc"}, ValueError, "isa must be one of"),
        ((X, W), {"schedule": 3}, TypeError, "schedule must be None"),
        ((X, W), {"post": [hp.post.relu]}, TypeError, r"post\[0\] must be made by a call"),
        ((X, W), {"post": [hp.post.add(integers(8))]}, ValueError, "does not broadcast"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        hp.conv(*arguments, **options)


@pytest.mark.parametrize("text", ["ic24oc24ih2kh1ph2", "ic8oc16id2kd1pd1iw30kw1pw1"])
def test_one_tap_on_a_padded_axis(text):
    check("conv", text)
