"""Fused layers, against their references in turn."""

import pickle
import re
import runpy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import own_primitive
import pytest
from support import BEST_FLOAT32, integers

import hlprims as hp
from hlprims import explore, extend
from hlprims.engine import kernels, requests
from hlprims.engine import layers as plain_calls
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators import digests, pipeline
from hlprims.measure.trial import Trial
from hlprims.schedules import ConvSchedule, FusionSchedule
from hlprims.schedules.targets import TARGETS

EXAMPLE = Path(__file__).parents[2] / "examples" / "pixel_shuffle.py"
BANDS = FusionSchedule(rows=3, bands=2)
POOL = partial(hp.max_pool, kernel=2)


def image(channels, height=19, width=6, batch=2):
    return integers(batch, height, width, channels).transpose(0, 3, 1, 2)


def conv(outputs, inputs, kernel, **more):
    w = hp.constant(integers(outputs, inputs, kernel, kernel, seed=kernel))
    return partial(hp.conv, w=w, **{"algorithm": "direct", **more})


def job_of(x, *layers, target=None, **more):
    recipe, constants = requests._ingredients(hp.fuse, (x, *layers), more, False)
    return recipe.job(tuple(constants), target)


def error_of(plan):
    return Trial(plan._recipe, plan._job).check()


class Uncompiled:
    """Stands for a plan, of which it has only the job."""

    def __init__(self, recipe, constants, job=None):
        self.job = job or recipe.job()

    def _at(self, recipe):
        return self


@pytest.fixture(autouse=True)
def registry():
    before = dict(PRIMITIVES)
    yield
    PRIMITIVES.clear()
    PRIMITIVES.update(before)


def test_three_layers_with_a_halo_at_any_size(threads):
    threads(2)
    depthwise = conv(8, 1, 3, groups=8, padding=1, stride=2, bias=integers(8))
    layers = conv(8, 8, 1, post=[hp.post.relu()]), depthwise, partial(POOL, stride=1)
    plan = hp.plan(hp.fuse, image(8), *layers, schedule=BANDS, dynamic=True)
    assert "arguments: x, layer2_bias" in str(plan) and "whole" not in str(plan)
    assert error_of(plan) == 0

    x, (w1, w2) = image(8, 30, 9, batch=3), (layer.keywords["w"].array for layer in layers[:2])
    middle = np.einsum("nchw,oc->nohw", x, w1[..., 0, 0]).clip(0)
    middle = np.pad(middle, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(middle, (3, 3), (2, 3))[:, :, ::2, ::2]
    sums = np.einsum("nchwij,cij->nchw", windows, w2[:, 0]) + integers(8)[:, None, None]
    expected = np.lib.stride_tricks.sliding_window_view(sums, (2, 2), (2, 3)).max((4, 5))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(plan))(x, integers(8)), expected)


def test_ours_inside_a_primitive_of_ones_own_is_checked_and_bundled(tmp_path):
    example = runpy.run_path(str(EXAMPLE))

    def schedule(stages):
        first, second = stages.layers
        _, band = stages.bands(rows=4)
        first.schedule().compute_at(second.schedule(), band)

    x, first = image(4), conv(8, 4, 1)
    shuffle = partial(example["pixel_shuffle"], factor=2)
    plan = hp.plan(hp.fuse, x, first, shuffle, schedule=schedule)
    result = explore.attempt(plan, seconds=0.001)
    assert result.error == 0
    assert re.search(r"fused_task.*\n(.*\n)?\s*produce layer1", result.code.loop_nest)

    w = first.keywords["w"].array
    squares = np.einsum("nchw,oc->nohw", x, w[..., 0, 0]).reshape(2, 2, 2, 2, 19, 6)
    folder = hp.build({"up": plan}, tmp_path / "net", targets=[BEST_FLOAT32])
    expected = squares.transpose(0, 1, 4, 2, 5, 3).reshape(2, 2, 38, 12)
    np.testing.assert_array_equal(hp.load(folder).up(x, w), expected)


def test_scales_pass_from_layer_to_layer():
    w = hp.constant(hp.quantize(integers(4, 4, 1, 1), dtype=np.int8, axis=0))
    requantized = partial(hp.conv, w=w, post=[hp.post.quantize(0.5, 100)])
    layers = POOL, requantized, partial(hp.avg_pool, kernel=1)
    plan = hp.plan(hp.fuse, hp.quantize(image(4)), *layers, schedule=BANDS)
    result = plan(hp.quantize(image(4)))
    assert error_of(plan) == 0 and (result.scale, result.zero_point) == (0.5, 100)


def test_layers_that_merge_their_axes_differently():
    x = image(4)
    y = hp.fuse(x, partial(hp.reorder, layout="plain"), POOL)
    np.testing.assert_array_equal(y, x[:, :, :18].reshape(2, 4, 9, 2, 3, 2).max((3, 5)))


LARGE = np.empty((1, 1080, 1920, 16), np.float32).transpose(0, 3, 1, 2)
TALL, SQUARE = np.empty((1 << 16, 64), np.float32), hp.constant(integers(64, 64))
DEPTHWISE, WINOGRAD = conv(16, 1, 3, groups=16), conv(16, 16, 3, algorithm="winograd")


@pytest.mark.parametrize(
    ("x", "layers"),
    [
        (LARGE, (DEPTHWISE, conv(16, 16, 1))),
        (LARGE, (partial(hp.elementwise, post=[hp.post.relu()]), DEPTHWISE)),
        (LARGE, (conv(16, 16, 1), partial(hp.softmax, axis=1))),
        (TALL, (partial(hp.gemm, b=SQUARE), partial(hp.gemm, b=SQUARE))),
    ],
)
def test_the_default_stores_a_small_part_of_what_lies_between(x, layers):
    job = job_of(x, *layers, target=TARGETS["avx2"])
    assert job.knobs.rows * job.knobs.bands * 16 <= x.shape[-2]
    module = pipeline.scheduled(job.nominal()).module("kernel")
    statement = pipeline._output(module, "stmt").decode()
    (allocation,) = re.findall(r"allocate layer1_buffer.*", statement)
    assert "fused_task" in statement[: statement.index(allocation)]
    assert f"* {job.problem.problems[0].outputs[0].shape[-2]} *" not in allocation


@pytest.mark.parametrize(
    ("x", "layers", "whole"),
    [
        (LARGE, (WINOGRAD, POOL), 0),
        (LARGE, (WINOGRAD, DEPTHWISE, POOL), 1),
        (LARGE, (DEPTHWISE, WINOGRAD), 2),
        (LARGE, (DEPTHWISE, partial(hp.resize, scale=2)), 2),
        (LARGE, (DEPTHWISE, partial(hp.group_norm, groups=4)), 2),
        (LARGE, (DEPTHWISE, partial(hp.softmax, axis=2)), 2),
        (image(16), (DEPTHWISE, POOL), 2),
    ],
)
def test_a_layer_is_whole_where_bands_would_repeat_work_or_save_nothing(x, layers, whole):
    assert job_of(x, *layers).schedule.count(" whole") == whole


def test_a_layer_keeps_its_knobs_on_the_target_that_they_count():
    layers = conv(8, 8, 1, schedule=(knobs := ConvSchedule(2, 1))), POOL
    assert job_of(image(8), *layers, isa="generic").layers[0].knobs == knobs
    other = job_of(image(8), *layers, isa="generic", target=TARGETS["avx2"])
    assert other.layers[0].knobs != knobs


@pytest.mark.parametrize("asked", [{"algorithm": "winograd"}, {"schedule": ConvSchedule(2, 1)}])
def test_plain_calls_keep_a_layers_choice_at_every_size(asked, monkeypatch):
    monkeypatch.setattr(plain_calls, "Plan", Uncompiled)
    monkeypatch.setattr(plain_calls, "_layer_of", cache(plain_calls._layer_of.__wrapped__))
    first = conv(2, 2, 3, **asked)
    for size in range(8, 10 + plain_calls.MAX_KERNELS):
        request = hp.fuse.gather(image(2, size, size), first, POOL)
        job = plain_calls.plan_for(requests.recipe_of(request)).job.layers[0]
        assert job.algorithm == first.keywords["algorithm"]
        assert job.knobs == asked.get("schedule", job.knobs)


def test_a_layer_that_is_defined_again_gets_a_new_plan():
    example = runpy.run_path(str(EXAMPLE))
    shuffle, x = partial(example["pixel_shuffle"], factor=2), integers(1, 4, 4, 4)
    before = requests.outline(hp.fuse.gather(x, POOL, shuffle), [x])
    assert requests.outline(hp.fuse.gather(x, POOL, shuffle), [x]) == before
    again = type("ShuffleSchedule", (example["ShuffleSchedule"],), {"__module__": "notebook"})
    entry = extend.register(replace(example["ENTRY"], schedules=(again,)))
    shuffle.func.gather.__globals__["ENTRY"] = entry
    assert requests.outline(hp.fuse.gather(x, POOL, shuffle), [x]) != before


def test_a_kernel_is_not_cached_if_a_layers_file_has_been_edited(monkeypatch):
    job = job_of(image(8), POOL, POOL)
    own = own_primitive.ENTRY.job(own_primitive.Mix(2, 2, 2, 0), job.target)
    job = replace(job, layers=(job.layers[0], own))
    assert kernels._is_as_on_disk(job)
    monkeypatch.setattr(digests, "is_edited", lambda kind: kind is own_primitive.Mix)
    assert not kernels._is_as_on_disk(job)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ((POOL,), "two layers or more"),
        ((POOL, np.tanh), "layer 2 must be a primitive"),
        ((POOL, partial(hp.max_pool, 2)), "layer 2 .* by keyword"),
        ((partial(POOL, isa="generic"), POOL), "give isa to fuse"),
        ((POOL, conv(8, 5, 1)), "layer 2, conv: x has 8 channels"),
        ((partial(POOL, return_indices=True), POOL), "layer 1, max_pool, has 2 results"),
        ((conv(8, 8, 1, post=[hp.post.sum()]), POOL), "only the last layer has an out"),
    ],
)
def test_errors_name_the_layer(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hp.fuse(image(8), *layers)
