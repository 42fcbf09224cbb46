"""Kernels whose map size is a run-time value."""

import itertools
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from random_problems import problem_and_algorithm
from support import BEST, X86, integers, nans, python, trial_of

import hlprims as hp
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.problems import dims, sizes
from hlprims.problems.window import Axis


def reference(x, w, **options):
    problem = hp.conv.gather(x, w, **options)
    problem = problem.describe(problem.arrays, *problem.options)
    return PRIMITIVES["conv"].reference(problem, {"x": x, "w": w})[0]


def channels_last(*shape):
    return np.moveaxis(integers(*shape), -1, 1)


@pytest.mark.slow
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
    least = sizes.symbolic(first.problem).least_sizes()["ih"]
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
def test_one_symbolic_job_has_the_arrays_of_every_size(name):
    for seed in range(40):
        rng = random.Random(seed)
        problem = sizes.with_dynamic(problem_and_algorithm(rng, name)[0], True)
        job = Recipe(name, problem).job()
        weights = [p.inputs[0] for p in job.packings.values() if not p.problem.dynamic]
        posed = sizes.Symbolic(problem, held := [label for t in weights for label in t.labels])
        with posed.guards.recording():
            general = job.resized(posed.problem)
            symbolic = [t.resized(posed.batches) for t in general.inputs + general.outputs]
        values = {label: least + rng.randint(0, 9) for label, least in posed.least_sizes().items()}
        example = {k: n for k, n in sizes.examples(problem).items() if k in held}
        values |= {"mb": example["b_mb"]} if example.get("b_mb", 1) > 1 else example
        values |= {label: rng.choice((1, values["mb"])) for label in posed.batches} | example
        assert all(dims.at(condition, values) >= 0 for condition in posed.conditions), problem
        fixed = job.resized(problem.resized(values))
        shapes = [tuple(dims.at(size, values) for size in t.shape) for t in symbolic]
        assert shapes == [tensor.shape for tensor in fixed.inputs + fixed.outputs], problem


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_guards_give_the_limits_that_a_problem_checks(name):
    for seed in range(10):
        problem = sizes.with_dynamic(problem_and_algorithm(random.Random(seed), name)[0], True)
        posed = sizes.symbolic(problem)
        for size in (size for size in posed.ranges if not size.follows):
            for valid, past in ((size.least, size.least - 1), (size.most, size.most + 1)):
                problem.resized(posed.least_sizes() | {size.label: valid})
                if 0 <= past < 2**31:
                    with pytest.raises(ValueError):
                        problem.resized(posed.least_sizes() | {size.label: past})


def test_a_new_size_poses_no_problem(monkeypatch):
    w, post = integers(16, 8, 3, 3, seed=1), [hp.post.add(channels_last(1, 3, 3, 16))]
    x = channels_last(1, 8, 8, 8)
    layer = hp.plan(hp.conv, x, hp.constant(w), stride=2, post=post, dynamic=True)
    monkeypatch.setattr(sizes, "fitted", None)
    for batch, operands, height, width in [(1, 1, 3, 9), (3, 1, 12, 4), (2, 2, 7, 7)]:
        x = channels_last(batch, height, width, 8)
        expected = reference(x, w, stride=2)
        operand = channels_last(operands, *expected.shape[2:], 16)
        assert_array_equal(layer(x, operand), expected + operand)
        assert_array_equal(
            layer(x, operand, out=np.empty_like(layer(x, operand))), expected + operand
        )


def test_a_constant_operand_holds_the_sizes_that_it_shows():
    w, operand = integers(16, 8, 3, 3, seed=1), channels_last(2, 3, 3, 16)
    x, post = channels_last(2, 8, 8, 8), [hp.post.add(hp.constant(operand))]
    layer = hp.plan(hp.conv, x, hp.constant(w), stride=2, post=post, dynamic=True)
    x = channels_last(2, 7, 8, 8)
    assert_array_equal(layer(x), reference(x, w, stride=2) + operand)
    with pytest.raises(ValueError, match="post0 has shape"):
        layer(channels_last(2, 5, 8, 8))
    with pytest.raises(ValueError, match="does not broadcast"):
        layer(channels_last(3, 8, 8, 8))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.5, 0.75, 2])
def test_a_scale_leaves_the_sizes_to_run_time(scale, tmp_path):
    options = {"scale": scale, "coordinates": "asymmetric"}
    layer = hp.plan(hp.resize, integers(1, 2, 8, 8), dynamic=True, **options)
    bundle = hp.load(hp.build({"layer": layer}, tmp_path / "scaled", targets=[BEST]))
    for height, width in [(2, 3), (13, 40), (7, 2)]:
        x = integers(2, 2, height, width)
        rows, columns = ((np.arange(int(n * scale)) / scale).astype(int) for n in (height, width))
        for call in (layer, bundle.layer):
            assert_array_equal(call(x), x[:, :, rows[:, None], columns])
