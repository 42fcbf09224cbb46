"""Very large inputs: bounded code below the limits, and a refusal at once above them."""

from dataclasses import replace

import numpy as np
import pytest
from support import BEST, check, job_of, python

import hlprims as hp
from hlprims.generators import pipeline

MAX_OBJECT_BYTES = 400_000
HUGE_WINDOWS = [
    "ih1500kh1500",
    "ih4kh3ph2000",
    "iw9000000kw40000sw30000",
    "iw9000000kw3dw4000000",
    "id90kd60sd30",
]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(HUGE_WINDOWS)))
@pytest.mark.parametrize(
    ("name", "channels"),
    [
        *((name, "ic4oc8") for name in ("conv", "conv_backward_data", "conv_backward_weights")),
        *((name, "g8ic8oc8") for name in ("conv", "conv_backward_data", "conv_backward_weights")),
        *((name, "ic8") for name in ("max_pool", "max_pool_backward", "avg_pool_backward")),
    ],
)
def test_no_window_is_unrolled_without_bound(name, channels, number):
    layout = ("channels_last", "plain")[number % 2]
    _, job = job_of(name, f"mb1{channels}{HUGE_WINDOWS[number]}", BEST, layout=layout)
    assert len(pipeline.emit(job.nominal(), "kernel")) < MAX_OBJECT_BYTES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("conv", "ic40000oc40000iw9kw1"),
        ("conv", "g100000ic200000oc300000iw9kw3"),
        ("conv_backward_weights", "ic40000oc40000iw9kw1"),
        ("roi_pool", "ic8ih4000oh3000rois1"),
        ("gemm", "40000x40000:40000x40000"),
    ],
)
def test_no_size_is_unrolled_without_bound(name, text):
    for part in job_of(name, text)[1].with_packings():
        assert len(pipeline.emit(part.nominal(), "kernel")) < MAX_OBJECT_BYTES


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: hp.conv(x, x, padding=2**30), "must be at most"),
        (lambda x: hp.conv(x, x, padding=10**6), "too large"),
        (lambda x: hp.conv(x, x, stride=2**40), "stride must be at most"),
        (lambda x: hp.conv_transpose(x, x, stride=10**6), "too large"),
        (lambda x: hp.max_pool(x, 10**9, padding=10**9), "must be at most"),
        (lambda x: hp.avg_pool_backward(x, (1, 1, 10**6, 10**6), 500_000), "at most"),
        (lambda x: hp.roi_pool(x, np.zeros((1, 5)), 10**6), "too large|must be at most"),
        (lambda x: hp.conv(x, x, post=[hp.post.relu()] * 1000), "the limit is 32"),
    ],
)
def test_past_a_limit_nothing_is_compiled(call, message, monkeypatch):
    monkeypatch.setattr(pipeline, "emit", None)
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 1, 2, 2), np.float32))


def test_a_chain_of_post_ops_makes_code_in_proportion():
    _, job = job_of("conv", "ic1oc16iw8kw1", post=["gelu", "mish", "log", "tanh"] * 8)
    assert len(pipeline.emit(job.nominal(), "kernel")) < MAX_OBJECT_BYTES


def test_more_than_2_to_the_31_elements():
    """Pages of zeros that are only read take no memory, and a stride keeps the result small."""
    done = python("""
    import mmap
    shape = (130, 1, 4096, 4096)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    x = np.ndarray(shape, np.float32, mmap.mmap(-1, 4 * int(np.prod(shape)), flags))
    x[-1, 0, 2048, 2048] = 7
    w = np.ones((2, 1, 1, 1), np.float32)
    y = hp.conv(x, w, stride=2048)
    dw, _ = hp.conv_backward_weights(x, y, w.shape, stride=2048)
    pooled = hp.max_pool(x, 1, stride=2048)
    print(x.size > 2**31, y.sum(), y[-1, 1, 1, 1], dw.sum(), pooled.sum(), pooled[-1, 0, 1, 1])
    """)
    assert done.stdout.split() == ["True", "14.0", "7.0", "98.0", "7.0", "7.0"]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("conv", "mb1ic8ih2oc4kh4sh2ph1", {}),
        ("max_pool", "mb3ic200iw215ow54kw1sw4pw0", {"indices": "window", "ceil_mode": True}),
        ("avg_pool", "mb1ic512id8kd4sd4", {"dynamic": True}),
    ],
)
def test_problems_whose_bounds_are_easily_overestimated(name, text, options):
    assert check(name, text, **options) == 0


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_scratch_memory_whose_size_would_wrap_is_refused(isa):
    knobs = hp.schedules.ConvWeightsSchedule(1, 4, inputs=16, outputs=16)
    _, job = job_of("conv_backward_weights", "mb1ic4oc8ih3000kh3000", isa, knobs)
    # With a free batch the size is no constant, and Halide works it out in 64 bits.
    job = replace(job, problem=replace(job.problem, dynamic=()))
    with pytest.raises(ValueError, match="over 2 GiB of scratch memory"):
        pipeline.emit(job.nominal(), "kernel")
