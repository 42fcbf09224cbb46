"""Operators whose sizes are computed from data. One plan must serve all the values."""

import numpy as np
import pytest
from onnx_models import agree, checked_in_one_plan, normal, parsed

import hlprims.onnx

NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "first": [0], "second": [1], "third": [2]}


def feeds(x, *settings):
    return [{"x": x, "n": np.array(each)} for each in settings]


def test_frames_from_durations():
    body = """up = Ceil(x)  total = ReduceSum<keepdims = 0>(up)  whole = Cast<to = 7>(total)
        y = Range(zero, whole, one)  z = Range(half, total, step)
        length = Size(y)  real = Cast<to = 1>(length)  again = Range(nought, real, unit)
        count = Unsqueeze(whole, first)  shape = Concat<axis = 0>(second, third, count)
        frames = ConstantOfShape(shape)  timed = Add(frames, again)
        sound = Conv<pads = [2, 2]>(timed, w)"""
    samples = [{"x": np.float32(x)} for x in ([1.5, 2, 3], [0.5], [300, 7], [2, 2])]
    reals = {"half": 0.5, "step": 0.75, "nought": 0.0, "unit": 1.0}
    signature = "(float[N] x) => (int64[] y, float[] z, float[] sound)"
    checked_in_one_plan(signature, body, samples, w=normal(3, 2, 5), **NUMBERS, **reals)


def test_a_range_in_either_direction():
    body = "a = Gather(n, zero)  b = Gather(n, one)  c = Gather(n, two)  y = Range(a, b, c)"
    samples = [{"n": np.array(n)} for n in ([0, 5, 2], [9, -3, -4], [3, 3, 1], [3, 9, -1])]
    checked_in_one_plan("(int64[3] n) => (int64[] y)", body, samples, two=np.int64(2), **NUMBERS)


def test_a_reshape_with_zeros_and_minus_ones():
    shapes = [2, 3, 4], [4, -1, 2], [0, 0, -1], [-1, 0, 1], [1, 1, 24]
    body = "r = Reshape(x, n)  y = Relu(r)"
    signature = "(float[A, 3, 4] x, int64[3] n) => (float[] y)"
    model = checked_in_one_plan(signature, body, feeds(normal(2, 3, 4), *shapes))
    for bad in feeds(normal(2, 3, 4), [5, 5, 1], [-2, 3, -4], [-1, 5, 1], [-1, -1, 2]):
        with pytest.raises(ValueError, match=r"Reshape 'r'.* cannot become"):
            model.run(bad)


def test_slices_and_splits():
    body = """a = Slice(n, first, second)  b = Slice(n, second, third)
        y = Slice(x, a, b, second)  z = Slice(x, a, b, second, back)
        length = Shape<start = 1>(y)  all = Shape<start = 1>(x)  left = Sub(all, length)
        parts = Concat<axis = 0>(length, left)  u, v = Split<axis = 1>(x, parts)"""
    ends = [1, 4], [-3, -1], [5, 2], [-1, -(2**63)], [0, 2**62], [-99, 99], [3, 3]
    signature = "(float[2, N] x, int64[2] n) => (float[] y, float[] z, float[] u, float[] v)"
    checked_in_one_plan(signature, body, feeds(normal(2, 7), *ends), back=[-2], **NUMBERS)


def test_pads_tiles_and_expansions():
    body = """pads = Concat<axis = 0>(first, n, first)  top = ReduceMax<keepdims = 0>(x)
        y = Pad(x, pads, top)  counts = Abs(n)  z = Tile(x, counts)
        shape = Concat<axis = 0>(counts, less, less)  unset = Equal(shape, less)
        sizes = Where(unset, second, shape)  wide = Expand(x, sizes)"""
    signature = "(float[3, N] x, int64[2] n) => (float[] y, float[] z, float[] wide)"
    samples = feeds(normal(3, 5), [2, 3], [0, 1], [-2, 4], [1, -1])
    checked_in_one_plan(signature, body, samples, less=[-1], **NUMBERS)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_all_the_pads_of_a_picture_from_data(mode):
    """As slices, each axis would square the length of the sizes' expressions."""
    signature = "(float[1, 3, 4, 5] x, int64[8] n) => (float[] y)"
    model = hlprims.onnx.compile(parsed(signature, f'y = Pad<mode = "{mode}">(x, n)', 19))
    x = normal(1, 3, 4, 5)
    for pads in np.array([[0, 0, 1, 1, 0, 0, 1, 1], [2, -1, 9, -2, 0, 3, -1, 11]]):
        pairs = pads.reshape(2, 4).T
        kept = x[*(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs)]
        (y,) = model.run({"x": x, "n": pads})
        np.testing.assert_array_equal(y, np.pad(kept, pairs.clip(0), mode))
    for last, message in [(1, "no element left"), (-1, "negative size")]:
        with pytest.raises(ValueError, match=message):
            model.run({"x": x, "n": np.array([0, 0, 0, -5, 0, 0, 0, last])})


@pytest.mark.parametrize("scale", [1.5, 0.7])
def test_sizes_that_pass_through_a_float(scale):
    body = """kept = Shape<end = 2>(x)  sides = Shape<start = 2>(x)  real = Cast<to = 1>(sides)
        scaled = Mul(real, scale)  down = Floor(scaled)  whole = Cast<to = 7>(down)
        sizes = Concat<axis = 0>(kept, whole)  y = Resize<mode = "linear">(x, , , sizes)"""
    samples = [{"x": normal(1, 2, *sides)} for sides in ((10, 20), (3, 7), (30, 5))]
    checked_in_one_plan("(float[1, 2, H, W] x) => (float[] y)", body, samples, scale=scale)


def test_a_size_that_the_first_guess_does_not_suit():
    body = "ones = Expand(unit, n)  y = Conv(ones, w)"
    model = parsed("(int64[1] n) => (float[] y)", body, unit=normal(1, 3, 1), w=normal(2, 3, 99))
    agree(hlprims.onnx.compile(model), model, n=np.array([120]))


def test_a_picture_that_is_padded_as_torchvision_does():
    """Its pads are turned round, and all later sizes must still be seen to be the same."""
    body = """all = Concat<axis = 0>(first, n, first, n, first, first, first, first)
        pairs = Reshape(all, two)  turned = Slice(pairs, less, least, first, less)
        ends = Transpose(turned)  pads = Reshape(ends, less)  p = Pad(x, pads)  c = Conv(p, w)
        sides = Shape<start = 2>(c)  shape = Concat<axis = 0>(less, sides)  r = Reshape(c, shape)
        flat = Reshape(r, less)  count = Size(c)  places = Range(zero, count, one)
        real = Cast<to = 1>(places)  y = Add(flat, real)"""
    samples = [*feeds(normal(1, 2, 5, 6), [0], [3], [-1]), *feeds(normal(1, 2, 9, 4), [2])]
    numbers = {"two": [-1, 2], "less": [-1], "least": [-(2**63)], "w": normal(2, 2, 1, 1)}
    signature = "(float[1, 2, H, W] x, int64[1] n) => (float[] y)"
    checked_in_one_plan(signature, body, samples, **numbers, **NUMBERS)


def test_anchors_that_are_counted_from_the_pictures_size():
    body = """p = MaxPool<kernel_shape = [1, 1], strides = [4, 4]>(x)  flat = Flatten(p)
        sides = Shape<start = 2>(x)  cells = Div(sides, four)
        shape = Concat<axis = 0>(second, cells)
        grid = Expand(half, shape)  anchors = Flatten(grid)  y = Add(flat, anchors)"""
    samples = [{"x": normal(1, 1, *sides)} for sides in ((8, 12), (32, 20))]
    signature = "(float[1, 1, H, W] x) => (float[] y)"
    checked_in_one_plan(signature, body, samples, four=[4], half=0.5, **NUMBERS)


def test_from_an_empty_axis_only_nothing_can_be_gathered():
    model = parsed("(float[N, 2] x, int64[K] at) => (float[K, 2] y)", "y = Gather(x, at)")
    run, x = hlprims.onnx.compile(model).run, np.zeros((0, 2), np.float32)
    assert run({"x": x, "at": np.int64([])})[0].shape == (0, 2)
    with pytest.raises(RuntimeError, match="Gather 'y'"):
        run({"x": x, "at": np.int64([0, 0])})
