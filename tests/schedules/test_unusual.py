"""The schedules for layers with few channels, large strides or large windows."""

import numpy as np
import pytest
from support import LAYOUTS, X86, check, integers, job_of, nans

import hlprims as hp
from hlprims.schedules import (
    ConvSchedule,
    ConvWeightsSchedule,
    PlanarSchedule,
    ScatterSchedule,
    SubpixelSchedule,
)


@pytest.mark.slow
@pytest.mark.parametrize("isa", X86)
@pytest.mark.parametrize(
    ("name", "text", "schedule"),
    [
        ("conv_backward_data", "mb2ic1ih11iw70oc9kh3kw70", SubpixelSchedule),  # a text CNN
        ("conv_backward_data", "mb2ic1iw700oc6kw100sw40pw7", SubpixelSchedule),  # an STFT
        ("conv", "mb1ic9ih7iw90oc1kh5ph2", PlanarSchedule),  # a last layer
        ("conv", "g5mb2ic15ih5iw47oc10kh3ph1", PlanarSchedule),  # narrow groups
        ("conv_backward_data", "g3mb1ic6ih5iw94oc12kh3sh2ph1", PlanarSchedule),
        ("max_pool_backward", "mb2ic5ih14kh9ph4", ScatterSchedule),
    ],
)
def test_the_rule_takes_the_nest_that_keeps_its_lanes_busy(name, text, schedule, isa):
    assert type(job_of(name, text, isa, layout="plain")[1].knobs) is schedule
    check(name, text, isa, layout="plain")


def test_a_dilated_layer_transposes_only_rows_that_exist():
    knobs = ConvSchedule(13, 1, rows=11, columns=3, copy_input=True, skip_columns=True)
    check("conv", "mb1ic16ih33oc16kh3dh11ph12", layout="plain", schedule=knobs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_phases_of_a_large_stride_with_groups_and_post_ops(dynamic):
    knobs = SubpixelSchedule(3, 1, columns=3, rows=2)
    options = {"bias": True, "post": ["add", "relu"], "dynamic": dynamic}
    check("conv_backward_data", "g2mb2ic4ih9iw75oc6kh3kw23sh2sw9ph1pw4", schedule=knobs, **options)


def test_an_infinite_gradient_reaches_only_its_own_window():
    dy, w = integers(1, 2, 6), np.abs(integers(2, 1, 25)) + 1
    dy[0, 1, 3] = np.inf
    dx = hp.conv_transpose(dy, w, stride=10, schedule=SubpixelSchedule(2, 1))
    assert list(np.flatnonzero(~np.isfinite(dx))) == list(range(30, 55))


@pytest.mark.parametrize(("outputs", "pack"), [(24, 2), (20, 4), (7, 2)])
def test_lanes_that_the_outputs_leave_idle_take_more_inputs(outputs, pack):
    knobs = ConvSchedule(3, 3, depth=16, pack=pack)
    check("conv", f"mb2ic32ih9oc{outputs}kh3ph1", "avx512", schedule=knobs, bias=True)


@pytest.mark.parametrize(("vectors", "pack"), [(1, 2), (3, 4)])
def test_a_packed_tile_may_be_narrower_than_a_vector(vectors, pack):
    check("conv", "mb1ic16ih5oc7kh2", "avx2", schedule=ConvSchedule(2, vectors, pack=pack))


def test_24_channels_are_packed_on_16_lanes():
    assert job_of("conv", "mb1ic144ih56oc24kh1", "avx512")[1].knobs.pack == 2


@pytest.mark.parametrize(
    "knobs",
    [ConvWeightsSchedule(2, 3, along_taps=True), ConvWeightsSchedule(1, 1, swap=True, taps=4)],
)
def test_the_weight_gradient_of_one_channel_takes_several_taps_at_once(knobs):
    check("conv_backward_weights", "mb2ic1ih6iw90oc7kh2kw37sw5pw3", layout="plain", schedule=knobs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("indices", ["window", "plane"])
def test_scatter(layout, indices):
    options = {"layout": layout, "indices": indices, "dynamic": indices == "plane"}
    check("max_pool_backward", "mb2ic19ih9kh5sh2dh1ph3", schedule=ScatterSchedule(8), **options)


@pytest.mark.parametrize("isa", X86)
def test_strided_windows_that_overlap_a_little_are_gathered(isa):
    _, job = job_of("max_pool_backward", "mb1ic64ih112kh3sh2ph1", isa)
    assert not isinstance(job.knobs, ScatterSchedule)


@pytest.mark.parametrize("index", [-1, 3, 7, 2**31, 2**40 + 1])
def test_a_scatter_drops_an_index_outside_its_window(index):
    dy, indices = np.ones((1, 1, 2), np.float32), np.array([[[index, 4]]])
    options = {"out": nans(1, 1, 5), "schedule": ScatterSchedule(1)}
    dx = hp.max_pool_backward(dy, indices, (1, 1, 5), 3, stride=2, **options)
    assert dx.tolist() == [[[0, 0, 0, 0, 1]]]
