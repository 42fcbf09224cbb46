"""Kernels whose map size is a run-time value."""

import itertools
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from random_problems import problem_and_algorithm
from support import X86, integers, nans, python, trial_of

import hlprims as hp
from hlprims.engine.registry import PRIMITIVES
from hlprims.problems import sizes
from hlprims.problems.lengths import lengths_of
from hlprims.problems.window import Axis


def reference(x, w, **options):
    problem = hp.conv.gather(x, w, **options)
    problem = problem.describe(problem.arrays, *problem.options)
    return PRIMITIVES["conv"].reference(problem, {"x": x, "w": w})[0]


def channels_last(*shape):
    return np.moveaxis(integers(*shape), -1, 1)


@pytest.mark.parametrize(
    ("isa", "text", "options"),
    [
        (X86[0], "ic9oc12ih5kh3ph1", {"layout": "blocked8", "post": ["add", "relu"]}),
        (X86[1], "ic8oc24ih9kh5sh2ph1dh1", {"layout": "channels_last", "bias": True}),
        (X86[2], "ic16oc32ih4kh3ph1", {"layout": "blocked16", "post": ["sum"]}),
        (X86[1], "ic3oc5ih4kh3ph2", {"layout": "plain"}),
        (X86[1], "g20ic20oc20ih4kh3ph1", {"layout": "channels_last", "post": ["add"]}),
        (X86[2], "g2ic8oc6ih4kh1sh2", {"layout": "channels_last"}),
    ],
)
def test_every_small_size_and_some_large(isa, text, options):
    first = trial_of("conv", text.replace("ih", "mb1ih", 1), isa, dynamic=True, **options)
    least = first.problem.least_sizes()["ih"]
    for size in [*range(least, least + 8), 13, 48, 49, 131]:
        for shape in (f"ih{size}iw{least + 2}", f"ih{least}iw{size}"):
            sized = text[: text.index("ih")] + f"mb1{shape}" + text[text.index("kh") :]
            trial = trial_of("conv", sized, isa, dynamic=True, **options)
            assert trial.job.nominal() == first.job.nominal()
            trial.check()


def test_same_padding_follows_the_size():
    w, options = integers(16, 8, 4, 3, seed=1), {"stride": 2, "padding": "same"}
    layer = hp.plan(hp.conv, channels_last(1, 8, 8, 8), hp.constant(w), dynamic=True, **options)
    assert "any size:  mb, ih, iw" in str(layer)
    layer = pickle.loads(pickle.dumps(layer))
    for shape in [(1, 1, 1), (2, 2, 7), (1, 31, 64), (1, 1, 1)]:
        x = channels_last(*shape, 8)
        assert_array_equal(layer(x), reference(x, w, **options))


def test_an_operand_along_one_axis_survives_a_map_of_one_row():
    w, post = integers(16, 8, 1, 1, seed=1), [hp.post.add(integers(4, 1))]
    layer = hp.plan(hp.conv, channels_last(1, 4, 4, 8), hp.constant(w), post=post, dynamic=True)
    for height, width in [(5, 3), (1, 6), (6, 1), (1, 1)]:
        x, operand = channels_last(1, height, width, 8), integers(height, 1, seed=2)
        assert_array_equal(layer(x, operand), reference(x, w) + operand)


def test_only_the_named_sizes_may_change():
    w = integers(16, 8, 3, 3, seed=1)
    layer = hp.plan(
        hp.conv, channels_last(1, 5, 7, 8), hp.constant(w), algorithm="direct", dynamic=["ih"]
    )
    x = channels_last(2, 30, 7, 8)
    assert_array_equal(layer(x), reference(x, w))
    with pytest.raises(ValueError, match=r"the plan needs \(1, 8, 5, 7\)"):
        layer(channels_last(1, 5, 8, 8))
    with pytest.raises(ValueError, match="the window covers 3 cells along h"):
        layer(channels_last(1, 2, 7, 8))
    with pytest.raises(ValueError, match="a dynamic size must be one of 'mb', 'ih', 'iw'"):
        hp.plan(hp.conv, x, w, dynamic=["ic"])
    with pytest.raises(TypeError, match="dynamic must be a bool or a list"):
        hp.plan(hp.conv, x, w, dynamic="ih")


def test_a_strided_gradient_takes_its_size_from_out_or_from_the_example():
    w, dy = hp.constant(np.float32([[[1, 10, 100]]])), np.ones((1, 1, 3), np.float32)
    layer = hp.plan(hp.conv_backward_data, dy[..., :2], w, (1, 1, 6), stride=2, dynamic=True)
    expected = [1, 10, 101, 10, 101, 10, 100, 0]
    for _ in range(2):
        assert layer(dy, out=nans(1, 1, 7)).ravel().tolist() == expected[:7]
        assert layer(dy).ravel().tolist() == expected
    with pytest.raises(ValueError, match="dy has shape"):
        layer(dy, out=nans(1, 1, 9))


def test_two_hundred_sizes_cost_at_most_four_compiles(tmp_path):
    code = """
    w = np.ones((24, 8, 3, 3), "f")
    for i in range(200):
        x = np.ones((1 + i % 2, 1 + i // 8, 2 + 5 * (i % 8), 8), "f").transpose(0, 3, 1, 2)
        y = hp.conv(x, w, padding=1)
        down, across = (np.convolve(np.ones(n), [1, 1, 1])[1:-1] for n in x.shape[2:])
        assert np.allclose(y, 8 * np.outer(down, across), rtol=0, atol=1e-3)
    """
    python(code, HLPRIMS_CACHE_DIR=tmp_path)
    assert 2 < len(list(tmp_path.glob("kernels/*.so"))) <= 4


def test_a_windows_formula_counts_the_windows():
    ranges = (range(1, 9), range(1, 5), range(1, 5), (1, 2), range(4), range(6), (False, True))
    for size, kernel, stride, dilation, before, after, ceil in itertools.product(*ranges):
        axis = Axis(size, kernel, stride, dilation, before, after, ceil=ceil)
        room = before + size + after - axis.extent
        starts = list(range(0, room + (stride if ceil else 1), stride))
        if ceil and starts and starts[-1] >= before + size:
            starts.pop()
        assert max(axis.out, 0) == len(starts), axis


@pytest.mark.parametrize("name", PRIMITIVES)
def test_declared_lengths_are_the_shapes_at_other_sizes(name):
    for seed in range(60):
        rng = random.Random(seed)
        problem = sizes.with_dynamic(problem_and_algorithm(rng, name)[0], True)
        values = {}
        for label in sizes.free_labels(problem):
            leader = sizes.leader(problem, label)
            values[label] = (
                values[leader] if leader else problem.least_sizes()[label] + rng.randint(0, 9)
            )
        resized = problem.resized(values)
        forms = [
            (problem, resized, problem.lengths()),
            (problem.canonical(), resized.canonical(), problem.canonical_lengths()),
        ]
        for before, after, known in forms:
            shapes = [lengths_of(tensor, known) for tensor in before.inputs + before.outputs]
            declared = [tuple(length.at(values) for length in shape) for shape in shapes]
            assert declared == [tensor.shape for tensor in after.inputs + after.outputs], problem
