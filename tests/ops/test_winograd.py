"""Winograd convolution: its matrices, its three passes, its accuracy and when it is chosen."""

import math

import numpy as np
import pytest
from support import X86, check, inner_loops, job_of, nans, trial_of

import hlprims as hp
from hlprims.engine.registry import PRIMITIVES
from hlprims.measure.trial import relative_error
from hlprims.problems.winograd import MAX_PATCH, transforms
from hlprims.schedules import PolyphaseSchedule, WinogradSchedule, WinogradWeightsSchedule

PASSES = ("conv", "conv_backward_data", "conv_backward_weights")


@pytest.mark.parametrize("taps", range(1, 6))
def test_the_matrices_filter(taps):
    rng = np.random.default_rng(taps)
    for outputs in range(1, MAX_PATCH + 2 - taps):
        x, w = rng.standard_normal(outputs + taps - 1), rng.standard_normal(taps)
        t = transforms(outputs, taps)
        np.testing.assert_allclose(t.tile.T @ (t.filter @ w * (t.patch @ x)), np.correlate(x, w))


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    ("text", "isa", "options"),
    [
        ("mb9ic32ih9oc48kh3ph1", "avx512", {}),  # images share a band, and the last is short
        ("mb2ic150ih10iw43oc33kh3ph0", "avx2", {"layout": "blocked8"}),
        ("mb2ic6ih3iw17oc10kh2kw5ph0pw6", "sse41", {"layout": "plain"}),
        ("mb2ic16iw2oc20kw3pw1", "avx2", {"dynamic": True, "filters": "channels_last"}),
    ],
)
def test_passes(name, text, isa, options):
    assert 0 <= check(name, text, isa, algorithm="winograd", **options) < 1e-5


@pytest.mark.parametrize(
    ("layout", "post"), [("blocked16", ["add", "relu", "sum"]), ("channels_last", ["tanh"])]
)
def test_post_ops_and_strips(layout, post):
    knobs = WinogradSchedule(2, 5, tiles=3, vectors=2, depth=8, columns=2, rows=3, shared=True)
    check("conv", "mb2ic20ih15iw23oc48kh3ph1", schedule=knobs, layout=layout, bias=True, post=post)


@pytest.mark.parametrize("name", PASSES[:2])
@pytest.mark.parametrize("knob", ["copy_input", "transform_weights", "prefetch"])
def test_each_way_to_bring_in_the_data_and_the_weights(name, knob):
    knobs = WinogradSchedule(4, 3, tiles=3, vectors=1, depth=16, **{knob: True})
    assert 0 < check(name, "mb2ic40ih9iw11oc35kh3ph1", schedule=knobs) < 1e-5


@pytest.mark.parametrize(
    ("text", "isa", "options"),
    [
        ("mb2ic3ih37oc32kh7sh2ph3", "avx512", {"layout": "plain", "to": "channels_last"}),
        ("mb1ic32ih14oc24kh3sh2ph1", "avx2", {"bias": True, "post": ["relu"]}),
        ("mb2ic20ih11iw30oc9kh3kw11sh1sw4ph1pw2", "sse41", {"layout": "blocked8"}),
        ("mb1ic16iw41oc16kw5sw3pw2", "avx2", {"dynamic": True}),
    ],
)
def test_a_strided_layer_by_its_phases(text, isa, options):
    assert 0 <= check("conv", text, isa, algorithm="polyphase", **options) < 1e-5


def test_every_cut_of_the_weight_gradient():
    cuts = {"inputs": 16, "outputs": 7, "columns": 2, "rows": 2, "shares": 2, "lots": 2}
    knobs = WinogradWeightsSchedule(1, 3, height=2, width=3, **cuts)
    check("conv_backward_weights", "mb3ic21ih11oc17kh3ph1", schedule=knobs)


@pytest.mark.parametrize("low", [-1, 0])
def test_accuracy_with_1024_channels(low):
    rng = np.random.default_rng(0)
    x = hp.reorder(rng.uniform(low, 1, (1, 1024, 28, 28)).astype("f"), "channels_last")
    w = rng.uniform(-1, 1, (64, 1024, 3, 3)).astype("f")
    y = hp.conv(x, w, padding=1, algorithm="winograd")
    conv = PRIMITIVES["conv"]
    (exact,) = conv.reference(conv.problem("mb1ic1024ih28oc64kh3ph1"), {"x": x, "w": w})
    assert 0 < relative_error(y, exact) < 1e-5


def test_a_plan_shows_the_choice_and_serves_any_batch_and_threads(threads):
    rng = np.random.default_rng(0)
    x = hp.reorder(rng.standard_normal((5, 64, 14, 14), np.float32), "channels_last")
    layer = hp.plan(hp.conv, x[:1], hp.constant(rng.standard_normal((64, 64, 3, 3), "f")))
    assert "algorithm: winograd" in repr(layer)
    hp.set_num_threads(1)
    whole = layer(x)
    hp.set_num_threads(3)
    for image in range(len(x)):
        np.testing.assert_array_equal(layer(x[image : image + 1]), whole[image : image + 1])


@pytest.mark.parametrize(
    ("text", "constants", "chosen"),
    [
        ("mb1ic128ih28oc128kh3ph1", (), "winograd"),
        ("mb1ic3ih224oc64kh3ph1", ("w",), "direct"),  # the transforms would outweigh the sums
        ("mb1ic512ih2oc512kh3ph1", ("w",), "direct"),
        ("mb1ic512ih7oc512kh3ph1", ("w",), "winograd"),
        ("mb1ic3ih224oc64kh7sh2ph3", ("w",), "polyphase"),
        ("mb16ic512ih7oc512kh3ph1", (), "winograd"),
    ],
)
def test_auto_counts_the_transforms(text, constants, chosen):
    problem, job = job_of("conv", text, "avx2")
    assert PRIMITIVES["conv"].job(problem, job.target, constants=constants).algorithm == chosen


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        ((4, 4, 3, 3), {"stride": 2}, "needs a stride of 1"),
        ((4, 4, 3, 3), {"dilation": 2}, "needs a dilation of 1"),
        ((4, 2, 3, 3), {"groups": 2}, "needs one group"),
        ((4, 4, 1, 1), {}, "needs a kernel of 2 to 5 taps"),
        ((4, 4, 7, 7), {}, "needs a kernel of 2 to 5 taps"),
        ((4, 4, 3, 3, 3), {}, "needs one or two spatial axes"),
        ((4, 4, 3, 3), {"schedule": WinogradSchedule(7, 4, 2, 2)}, "height must be at most 6"),
        ((4, 4, 3, 3), {"schedule": "source"}, "has no source kernel"),
    ],
)
def test_refusals_say_why(w, options, message):
    with pytest.raises(ValueError, match=message):
        hp.conv(nans(1, 4, *[8] * (len(w) - 2)), nans(*w), algorithm="winograd", **options)


@pytest.mark.parametrize("isa", X86)
def test_products_stay_in_registers(isa):
    loops = inner_loops("conv", "ic64ih28oc64kh3ph1", isa, algorithm="winograd")
    products = [
        loop for loop in loops if any("broadcast" in s or "shuf" in s for s in loop.instructions)
    ]
    assert products and min(loop.spills for loop in products) == 0


@pytest.mark.parametrize("kernel", [3, 5])
def test_the_error_on_tiny_maps_is_bounded_by_the_sum_of_magnitudes(kernel):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((32, 32, kernel, kernel), np.float32)
    options = {"padding": kernel // 2, "dynamic": True}
    maps = [rng.standard_normal((2, n, n, 32), np.float32).transpose(0, 3, 1, 2) for n in (2, 1, 3)]
    winograd, direct = (
        hp.plan(hp.conv, maps[0], w, algorithm=name, **options) for name in ("winograd", "direct")
    )
    for x in maps:
        assert np.abs(winograd(x, w) - direct(x, w)).max() < 1e-5 * direct(abs(x), abs(w)).max()


# Under "auto", each output keeps to its own window


def uneven_maps(shape):
    """Yield maps in which some windows hold far less than their neighbours."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    some, left = rng.random((shape[0], 1, *shape[2:])) < 0.03, np.arange(shape[-1]) < shape[-1] // 2
    for marker in (np.nan, np.inf, -9999, -1e6, 3e38):
        for where in (some, rng.random(shape) < 0.03 / shape[1], left):
            yield np.where(where, marker, x)
    for scale in (0, 1e-6):
        yield np.where(some | left, x, scale * x)
    yield some * x * 1e-33
    yield np.sign(x) * 3e37  # Only the transforms overflow.


def window_peaks(primitive, problem, x):
    """Return the largest magnitude in each window, as a filter for each tap picks it out."""
    kernel = [axis.kernel for axis in problem.window]
    single = type(problem)(1, 1, problem.window, batch=problem.batch)
    peaks = {single.inputs[0].name: np.fmin(abs(x.astype("d")), 1e300).max(1, keepdims=True)}
    filters = np.eye(math.prod(kernel)).reshape(-1, 1, 1, *kernel)
    return np.max([primitive.reference(single, peaks | {"w": w})[0] for w in filters], axis=0)


def assert_keeps_to_windows(trial, maps, w):
    """Scale each output channel's weights so that their magnitudes sum to 1, and try each map."""
    problem, name = trial.problem, trial.problem.inputs[0].name
    w = w / abs(w).sum((1 - problem.output_axis, *range(2, w.ndim)), keepdims=True)
    for x in maps:
        given = {name: x.astype(problem.dtype), "w": w.astype(problem.dtype)}
        trial.take(trial.arrays | given)
        trial.poison()
        trial.run()
        y, peaks = np.asarray(trial.outputs[0], "d"), window_peaks(trial.primitive, problem, x)
        with np.errstate(invalid="ignore"):
            exact = trial.expected[0].astype("d")
            # A bias is rounded together with the sum, and so is a result in bfloat16.
            rounding = 1e-6 * problem.bias + abs(exact) * 2**-7 * (problem.dtype == "bfloat16")
            is_close = np.isfinite(exact) & (abs(y - exact) <= 1e-3 * peaks + rounding)
        assert (is_close | (y == exact) | np.isnan(y) & np.isnan(exact)).all()


def falling_back(**knobs):
    return WinogradSchedule(4, 3, tiles=3, vectors=1, depth=16, fallback=True, **knobs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "isa", "options"),
    [
        ("conv", "mb3ic64ih14oc64kh3ph1", "avx512", {"bias": True, "post": ["sum", "abs"]}),
        ("conv", "mb1ic64ih20iw45oc40kh3ph3", "avx2", {"layout": "plain"}),
        ("conv", "mb2ic150ih18oc33kh5ph2", "sse41", {"layout": "blocked8"}),
        ("conv", "mb2ic72ih17iw30oc48kh3ph1", "avx512", {"dynamic": True, "layout": "blocked16"}),
        ("conv", "mb1ic64ih21oc64kh3ph0", "avx2", {"dtype": "bfloat16"}),
        ("conv", "mb1ic3ih56oc64kh7sh2ph3", "avx2", {"layout": "plain", "to": "channels_last"}),
        ("conv", "mb1ic32ih23oc32kh5sh2ph2", "avx2", {"dynamic": True}),
        ("conv", "mb2ic35ih19oc20kh3ph1", "avx512", {"schedule": falling_back(shared=True)}),
        ("conv_backward_data", "mb1ic64ih16oc96kh3ph1", "avx2", {}),
        (
            "conv_backward_data",
            "mb1ic20ih16oc40kh3kw2ph1pw0",
            "avx2",
            {"schedule": falling_back(transform_weights=True)},
        ),
    ],
)
def test_auto_keeps_each_output_to_its_own_window(name, text, isa, options):
    trial = trial_of(name, text, isa, **options)
    assert trial.job.knobs.fallback
    assert trial.check() > 0, "ordinary data must take Winograd's algorithm"
    w = np.random.default_rng(1).standard_normal(trial.arrays["w"].shape)
    assert_keeps_to_windows(trial, uneven_maps(trial.problem.inputs[0].shape), w)


def test_whole_blocks_of_phases_may_lack_a_tap():
    knobs = PolyphaseSchedule(5, 1, tiles=6, vectors=1, depth=16, fallback=True)
    trial = trial_of("conv", "mb2ic16ih10iw12oc5kh5kw2sh3sw2ph4pw0", "avx2", schedule=knobs)
    w = np.random.default_rng(1).standard_normal(trial.arrays["w"].shape)
    assert_keeps_to_windows(trial, uneven_maps(trial.problem.inputs[0].shape), w)


@pytest.mark.slow
@pytest.mark.parametrize(("side", "depth"), [(4, 128), (5, 64), (6, 128)])
def test_the_worst_rounding_stays_within_the_bound(side, depth):
    """Equal channels round alike, and a filter of one tap has no errors that cancel."""
    knobs = WinogradSchedule(side, side, tiles=4, vectors=2, depth=depth, fallback=True)
    trial, rng = trial_of("conv", "mb1ic128ih77oc36kh3", schedule=knobs), np.random.default_rng(0)
    x = rng.choice([-1, 1], (77, 77)) * rng.uniform(0.9, 1, (77, 77)) * np.ones((1, 128, 1, 1))
    hole = np.arange(77) % 11 < 3
    maps = (np.where(hole[:, None] & hole, x / 2**k, x) for k in range(1, 9))
    assert_keeps_to_windows(trial, maps, np.tile(np.eye(9).reshape(9, 1, 3, 3), (4, 128, 1, 1)))


def test_tiles_fall_back_alike_on_any_number_of_threads(threads):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 28, 28, 64), np.float32).transpose(0, 3, 1, 2)
    x[:, 5, ::9, ::11] = -9999
    layer = hp.plan(hp.conv, x, hp.constant(rng.standard_normal((64, 64, 3, 3), "f")))
    assert "fallback=True" in repr(layer)
    threads(1)
    alone = layer(x)
    threads(3)
    np.testing.assert_array_equal(layer(x), alone)
