"""The backward passes of dense and grouped convolution, and the transposed convolution."""

from dataclasses import replace

import numpy as np
import pytest
from support import X86, check, inner_loops, integers, job_of, nans, row

import hlprims as hp
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.measure.trial import Trial
from hlprims.schedules import ConvSchedule, ConvWeightsSchedule

PASSES = ("conv_backward_data", "conv_backward_weights")
CASES = [
    ("mb2ic32ih9oc48kh3ph1", "avx512", "channels_last"),
    ("mb3ic20ih10oc33kh3sh2ph1", "avx2", "blocked8"),
    ("mb2ic17ih7iw12oc19kh1sh2sw3", "avx512", "blocked16"),  # strides that leave input unread
    ("mb2ic3ih20oc16kh7sh2ph3", "sse41", "channels_last"),  # fewer channels than a vector
    ("g2mb2ic6iw17oc10kw2sw3dw1pw4", "sse41", "plain"),  # padding larger than the kernel
    ("mb2ic5ih4oc2kh2sh2dh1ph5", "avx2", "channels_last"),  # a stride that divides the dilation
    ("g3mb1ic48id4ih5iw6oc96kd3sd2pd1", "avx512", "channels_last"),
    ("mb5ic24ih19oc40kh1", "avx2", "plain"),
    ("mb1ic8ih33oh3oc8kh9sh11ph0", "avx512", "plain"),
]


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(("text", "isa", "layout"), CASES)
def test_default_rule(name, text, isa, layout):
    check(name, text, isa, layout=layout, algorithm="direct")


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("isa", X86)
def test_source_schedule(name, isa):
    check(name, "mb2ic40ih11oc64kh3ph1", isa, layout="blocked8", schedule="source")


@pytest.mark.parametrize(("isa", "inputs"), [("sse41", 4), ("avx2", 4), ("avx512", 8)])
def test_source_steps_over_input_channels_as_onednn_does(isa, inputs):
    _, job = job_of("conv_backward_weights", "ic64ih14oc64kh3ph1", isa, schedule="source")
    assert (job.knobs.channels, job.knobs.swap, job.knobs.whole_rows) == (inputs, True, True)
    assert job.knobs.tasks(job.problem) == (64 // job.target.block) ** 2


@pytest.mark.parametrize("name", PASSES)
def test_run_time_sizes(name):
    check(name, "mb2ic16ih5iw1oc24kh3sh2ph1", dynamic=True, algorithm="direct")


def test_every_cut_of_the_sum_gives_the_same_integers():
    cuts = {"inputs": 8, "outputs": 7, "columns": 4, "rows": 3, "images": 2, "shares": 3, "lots": 2}
    knobs = ConvWeightsSchedule(1, 3, swap=True, copy_input=False, copy_errors=False, **cuts)
    check("conv_backward_weights", "mb3ic21ih10oc37kh3ph1", schedule=knobs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("ic37ih5oc21kh1", {}),
        ("ic40ih7oc19kh1sh2ph1", {"layout": "blocked8", "dtype": "bfloat16"}),
        ("ic24ih2iw17oc16kh1", {"layout": "plain", "dynamic": True}),
    ],
)
def test_tiles_go_straight_to_the_result_only_while_the_sum_is_one_chunk(text, options):
    cuts = {"inputs": 32, "outputs": 9, "columns": 40, "rows": 8, "images": 2}
    knobs = ConvWeightsSchedule(2, 3, stores_tiles=True, **cuts)
    for batch in (1, 2, 3):
        check("conv_backward_weights", f"mb{batch}{text}", "avx2", schedule=knobs, **options)


@pytest.mark.parametrize("isa", X86)
def test_only_a_large_result_of_few_pixels_is_stored_from_registers(isa):
    texts = (
        "mb1ic512ih7oc2048kh1",
        "mb8ic512ih7oc2048kh1",
        "mb1ic64ih7oc64kh1",
        "ic512ih7oc512kh3",
    )
    jobs = (job_of("conv_backward_weights", text, isa, algorithm="direct")[1] for text in texts)
    assert [job.knobs.stores_tiles for job in jobs] == [True, False, False, False]
    with pytest.raises(ValueError, match="stores_tiles needs a kernel of one tap"):
        job_of(
            "conv_backward_weights", texts[-1], isa, ConvWeightsSchedule(1, 3, stores_tiles=True)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("mb2ic24ih9iw29oc9kh1sh2", {"bias": True, "post": ["add", "relu"]}),
        ("mb1ic24ih8iw40oc9kh3kw1sh2sw3ph1pw2", {"layout": "blocked8"}),
        ("mb1ic16ih5iw27oc12kh1sh2", {"dynamic": True}),
        ("mb1ic16ih5iw27oc12kh1sh2", {"dtype": "uint8", "scales": "channel"}),
    ],
)
def test_a_strided_kernel_one_wide_stores_its_zeros_with_each_tile(text, options):
    knobs = ConvSchedule(3, 2, rows=3, columns=2, prefetch=True)
    check("conv_backward_data", text, "avx2", schedule=knobs, **options)


def test_strided_backward_data_multiplies_no_zeros():
    """Were zeros inserted into dy, a NaN weight would reach every cell of dx."""
    dx = hp.conv_backward_data(row(1, 1, 1), row(1, np.nan), (1, 1, 6), stride=2)
    np.testing.assert_array_equal(dx, row(1, np.nan, 1, np.nan, 1, np.nan))


def test_worked_example():
    x, w, dy = row(1, 2, 3, 4, 5, 6), row(1, 10, 100), row(1, 1)
    dx = hp.conv_backward_data(dy, w, x.shape, stride=2, out=nans(1, 1, 6))
    dw, db = hp.conv_backward_weights(x, dy, w.shape, stride=2, out=(nans(1, 1, 3), nans(1)))
    assert (dx.ravel().tolist(), dw.ravel().tolist()) == ([1, 10, 101, 10, 100, 0], [4, 6, 8])
    assert db.tolist() == [2]


def test_both_passes_are_adjoint_to_the_forward_one():
    options = {"stride": (2, 3), "padding": ((0, 3), (1, 0)), "dilation": (2, 1), "groups": 2}
    x = hp.reorder(integers(3, 10, 11, 13), "channels_last")
    w = hp.reorder(integers(6, 5, 3, 2, seed=1), "channels_last")
    y = hp.conv(x, w, **options)
    dy = hp.reorder(integers(*y.shape, seed=2), "channels_last")
    dx = hp.conv_backward_data(dy, w, x.shape, **options)
    dw, _ = hp.conv_backward_weights(x, dy, w.shape, **options)
    assert (y * dy).sum() == (x * dx).sum() == (w * dw).sum() != 0
    assert (dx.strides, dw.strides) == (x.strides, w.strides)


def test_gradients_do_not_depend_on_the_threads(threads):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 7, 16, 30, 30), np.float32)
    results = []
    for count in (1, 2, 5):
        hp.set_num_threads(count)
        dw, db = hp.conv_backward_weights(x, dy, (16, 16, 1, 1))
        results.append(dw.tobytes() + db.tobytes())
    assert len(set(results)) == 1


def test_an_empty_batch_has_zero_gradients():
    dw, db = hp.conv_backward_weights(integers(0, 2, 5), integers(0, 3, 4), (3, 2, 2))
    assert (dw.shape, db.shape) == ((3, 2, 2), (3,)) and not dw.any() and not db.any()


def test_transpose_takes_pytorchs_arguments():
    x, w, bias = integers(2, 4, 5), integers(4, 3, 3, seed=1), integers(6, seed=2)
    options = {"stride": 2, "padding": 1, "output_padding": 2, "dilation": 3, "groups": 2}
    y = hp.conv_transpose(x, w, bias, **options, post=[hp.post.relu()])
    full = np.zeros((2, 6, 17))
    for channel, cell, tap in np.ndindex(4, 5, 3):
        outputs = slice(channel // 2 * 3, channel // 2 * 3 + 3)
        full[:, outputs, 2 * cell + 3 * tap] += np.outer(x[:, channel, cell], w[channel, :, tap])
    np.testing.assert_array_equal(y, np.maximum(full[..., 1:-1] + bias[:, None], 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: hp.conv_backward_data(x, w, (1, 4, 9)), r"dy must have shape \(1, 4, 7\)"),
        (lambda x, w: hp.conv_backward_data(x, w, (1, 3, 7)), "input_shape has 3 channels"),
        (lambda x, w: hp.conv_backward_data(x, w, x), "input_shape must be a tuple"),
        (lambda x, w: hp.conv_backward_weights(x, x, w.shape), r"dy must have shape \(1, 4, 3\)"),
        (lambda x, w: hp.conv_transpose(x, w, output_padding=1), "less than stride or dilation"),
        (lambda x, w: hp.conv_transpose(x, w, padding=4), "trims the whole result"),
        (lambda x, w: hp.conv_transpose(x, w[:3]), r"w must have shape \(4, "),
        (
            lambda x, w: hp.conv_backward_weights(
                x, x[..., :3], w.shape, schedule=ConvWeightsSchedule(6, 6)
            ),
            "needs 43 vector registers",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(integers(1, 4, 5), integers(4, 4, 3))


@pytest.mark.parametrize("isa", X86)
def test_weight_sums_stay_in_registers(isa):
    loops = inner_loops("conv_backward_weights", "ic128ih14oc96kh3ph1", isa, algorithm="direct")
    assert loops and not any(loop.spills for loop in loops)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("name", ["conv", "conv_backward_weights"])
def test_a_batch_that_is_compiled_in_counts_every_image(name, algorithm):
    problem = replace(PRIMITIVES[name].problem("mb3ic8ih6oc8kh3"), dynamic=())
    Trial(Recipe(name, problem, algorithm)).check()
