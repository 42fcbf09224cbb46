"""Sorting, suppressing, scattering and sampling, each with one plan for all its sizes."""

import itertools

import numpy as np
import pytest
from onnx_models import agree, checked, checked_in_one_plan, kernels, normal, parsed, primitives
from support import BEST

import hlprims as hp
import hlprims.onnx

NAN = np.nan


def integers(high, *shape, low=0, dtype=np.int64):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def boxes(*shape, side=40):
    """Whole corners, in any order, give empty boxes and overlaps that just meet a threshold."""
    corners = integers(side, *shape, 2, dtype=np.float32)
    return np.concatenate([corners, corners + integers(12, *shape, 2, low=-3, dtype="f4")], -1)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("kind", ["float", "double", "int64"])
def test_top_k_takes_the_first_of_equals_and_nan_as_the_largest(kind, largest):
    samples = []
    for length, k in [(1, 1), (5, 0), (5, 5), (70, 3), (300, 16), (300, 17), (999, 999), (999, 90)]:
        x = integers(40, 3, length, low=-40, dtype={"float": "f4", "double": "f8"}.get(kind, "i8"))
        if kind != "int64":
            x[1, ::23], x[2, 1::29], x[2, 2::31] = NAN, np.inf, -np.inf
        samples.append({"x": x, "k": np.int64([k])})
    samples.append({"x": x[:0], "k": np.int64([2])})
    signature = f"({kind}[N, L] x, int64[1] k) => ({kind}[N, K] y, int64[N, K] at)"
    checked_in_one_plan(signature, f"y, at = TopK<largest = {largest}>(x, k)", samples)


@pytest.mark.parametrize("k", [-1, 6, 2**40])
def test_a_k_that_the_axis_cannot_give(k):
    model = parsed("(float[N, L] x, int64[1] k) => (float[N, K] y)", "y, at = TopK(x, k)")
    with pytest.raises(RuntimeError, match=f"TopK 'y': k is {k}, but the axis has 5 elements"):
        hlprims.onnx.compile(model).run({"x": normal(2, 5), "k": np.int64([k])})


@pytest.mark.parametrize(
    "options", ["sorted = 1", "sorted = 0", "axis = 0", "axis = 0, sorted = 0"]
)
def test_unique(options):
    shape = "K, 2" if "axis" in options else "K"
    signature = f"(int64[N, 2] x) => (int64[{shape}] y, int64[K] at, int64[M] which, int64[K] n)"
    samples = [{"x": integers(4, rows, 2, low=-3)} for rows in (1, 2, 9, 200)]
    checked_in_one_plan(signature, f"y, at, which, n = Unique<{options}>(x)", samples)


def test_unique_has_one_zero_and_one_nan():
    model = parsed("(float[N] x) => (float[K] y, int64[K] n)", "y, at, which, n = Unique(x)")
    run = hlprims.onnx.compile(model).run
    y, counts = run({"x": np.float32([NAN, 0, -1, -0.0, -NAN, np.inf])})
    np.testing.assert_array_equal(y, [-1, 0, np.inf, NAN])
    assert counts.tolist() == [1, 2, 1, 2]
    assert [each.shape for each in run({"x": np.float32([])})] == [(0,), (0,)]


SUPPRESSION = """(float[N, B, 4] boxes, float[N, C, B] scores, int64[1] most, float[1] overlap)
    => (int64[K, 3] y)"""


@pytest.mark.parametrize(("centred", "threshold"), [(0, ""), (0, ", least"), (1, ", least")])
def test_suppression(centred, threshold):
    samples = []
    for (images, classes, count), most, overlap in itertools.product(
        [(1, 1, 0), (1, 1, 1), (2, 3, 30), (1, 2, 700)], [-1, 0, 3, 40, 2**63 - 1], [0, 0.25, 1]
    ):
        scores = integers(20, images, classes, count, dtype=np.float32)
        scores[..., 5::11] = NAN if threshold else -np.inf
        limits = {"most": np.int64([most]), "overlap": np.float32([overlap])}
        samples.append({"boxes": boxes(images, count), "scores": scores, **limits})
    body = f"""y = NonMaxSuppression<center_point_box = {centred}>(
        boxes, scores, most, overlap{threshold})"""
    checked_in_one_plan(SUPPRESSION, body, samples, least=np.float32([4]))


def test_an_overlap_that_is_no_share():
    model = parsed(SUPPRESSION, "y = NonMaxSuppression(boxes, scores, most, overlap)")
    inputs = {"boxes": boxes(1, 5), "scores": normal(1, 1, 5), "most": np.int64([3])}
    with pytest.raises(RuntimeError, match=r"iou_threshold is 1\.5, but must be from 0 to 1"):
        hlprims.onnx.compile(model).run(inputs | {"overlap": np.float32([1.5])})


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_scattering_to_places_that_repeat(kind, dtype, reduction):
    body = f"""y = ScatterElements<reduction = "{reduction}">(x, at, new)
        z = ScatterND<reduction = "{reduction}">(x, rows, new)"""
    signature = f"""({kind}[N, C] x, int64[K, C] at, int64[K, 1] rows, {kind}[K, C] new)
        => ({kind}[N, C] y, {kind}[N, C] z)"""
    samples = [
        {
            "x": integers(9, n, c, low=-9, dtype=dtype),
            "at": integers(n, k, c, low=-n),
            "rows": integers(n, k, 1, low=-n),
            "new": integers(4, k, c, low=-3, dtype=dtype),
        }
        for n, c, k in [(1, 1, 1), (3, 5, 0), (3, 5, 9), (20, 37, 6)]
    ]
    checked_in_one_plan(signature, body, samples, 18)


def test_a_scatter_with_fewer_columns_than_its_array():
    signature = "(float[N, C] x, int64[K, D] at, float[K, D] new) => (float[N, C] y)"
    inputs = {"x": normal(4, 5), "at": integers(4, 2, 3, low=-4), "new": normal(2, 3)}
    checked_in_one_plan(signature, "y = ScatterElements(x, at, new)", [inputs])


def test_a_scatter_overwrites_only_what_nothing_reads_later():
    body = """a = ScatterElements(x, at, new)  b = ScatterElements<reduction = "add">(a, at, new)
        c = ScatterElements<reduction = "mul">(b, at, new)  d = ScatterElements(c, at, c)
        y, z = Loop(twice, "", x) <body = step (int64 i, bool on, float[N, C] old)
            => (bool more, float[N, C] next, float[N, C] item) {
            more = Identity(on)  next = ScatterElements<reduction = "add">(old, at, new)
            item = ScatterElements<reduction = "add">(d, at, next) }>"""
    signature = """(float[N, C] x, int64[N, C] at, float[N, C] new)
        => (float[N, C] y, float[2, N, C] z, float[N, C] b)"""
    inputs = {"x": normal(4, 5), "at": integers(4, 4, 5), "new": normal(4, 5, seed=1)}
    checked_in_one_plan(signature, body, [inputs], twice=2)


@pytest.mark.parametrize("index", [4, -5, 2**62])
@pytest.mark.parametrize("operator", ["ScatterElements", "ScatterND"])
def test_a_scatter_checks_its_indices(operator, index):
    signature = "(float[N, 1] x, int64[K, 1] at, float[K, 1] new) => (float[N, 1] y)"
    model = hlprims.onnx.compile(parsed(signature, f"y = {operator}(x, at, new)"))
    with pytest.raises(RuntimeError, match=f"{operator} 'y': {index} is out of range"):
        model.run({"x": normal(4, 1), "at": np.int64([[0], [index]]), "new": normal(2, 1)})


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_is_written_at_each_sequences_place(mode):
    signature = """(float[N, 2, T, 3] cache, float[N, 2, L, 3] new, int64[N] at)
        => (float[N, 2, T, 3] y)"""
    body = f'y = TensorScatter<mode = "{mode}">(cache, new, at)'
    model = hlprims.onnx.compile(parsed(signature, body, 24))
    cache, new = normal(2, 2, 5, 3), normal(2, 2, 2, 3)
    for starts in ([0, 3], [4, 1], [-1, 0]):
        inputs, expected = {"cache": cache, "new": new, "at": np.int64(starts)}, cache.copy()
        for image, i in np.ndindex(2, 2):
            expected[image, :, (starts[image] + i) % 5] = new[image, :, i]
        if mode == "circular" or starts == [0, 3]:
            np.testing.assert_array_equal(model.run(inputs)[0], expected)
        else:
            with pytest.raises(RuntimeError, match="out of range"):
                model.run(inputs)


def test_unpooling_puts_each_maximum_back():
    window = "kernel_shape = [2, 2], strides = [2, 2]"
    body = f"""top, at = MaxPool<{window}>(x)  y = MaxUnpool<{window}>(top, at)
        same, turned = MaxPool<{window}, storage_order = 1>(x)"""
    signature = """(float[N, 3, H, W] x)
        => (float[N, 3, H, W] y, int64[N, 3, P, Q] at, int64[N, 3, P, Q] turned)"""
    samples = [{"x": integers(3, n, 3, h, w, dtype="f4")} for n, h, w in [(1, 4, 4), (2, 6, 38)]]
    checked_in_one_plan(signature, body, samples)


REGIONS = "(float[N, 3, H, W] x, float[K, 4] boxes, int64[K] images) => (float[K, 3, 2, 3] y)"
POOLINGS = {
    "RoiAlign": """y = RoiAlign<mode = "max", output_height = 2, output_width = 3,
        spatial_scale = 0.25>(x, boxes, images)""",
    "MaxRoiPool": """real = Cast<to = 1>(images)  column = Unsqueeze(real, last)
        rois = Concat<axis = 1>(column, boxes)
        y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.25>(x, rois)""",
}


@pytest.mark.parametrize("operator", POOLINGS)
def test_the_largest_in_each_bin_of_a_box(operator):
    corners = np.sort(16 + 20 * normal(30, 2, 2), 1).reshape(-1, 4)
    samples = [
        {"x": normal(n, 3, h, w), "boxes": corners[:count], "images": integers(n, count)}
        for n, h, w, count in [(1, 2, 2, 1), (3, 9, 11, 30)]
    ]
    model = checked_in_one_plan(REGIONS, POOLINGS[operator], samples, last=[1])
    (y,) = model.run(samples[1] | {"boxes": corners[:0], "images": integers(1, 0)})
    assert y.shape == (0, 3, 2, 3)
    for image in (-1, 3):
        with pytest.raises(RuntimeError, match=rf"{operator} 'y': {image} is no image.* row 1"):
            model.run(samples[1] | {"boxes": corners[:2], "images": np.int64([0, image])})


@pytest.mark.parametrize(
    ("mode", "padding", "corners", "channels"),
    [("linear", "zeros", 0, 19), ("nearest", "reflection", 1, 2), ("cubic", "border", 0, 1)],
)
def test_grid_sample(mode, padding, corners, channels):
    samples = []
    for n, h, w, points in [(1, 1, 1, 1), (2, 3, 5, 70), (2, 9, 2, 5)]:
        grid = integers(40, n, 3, points, 2, low=-40, dtype=np.float32) / 16
        grid[0, 0, 0, 1] = NAN
        samples.append({"x": normal(n, channels, h, w), "grid": grid})
    signature = f"(float[N, {channels}, H, W] x, float[N, P, Q, 2] grid) => (float[N, C, P, Q] y)"
    options = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}'
    checked_in_one_plan(signature, f"y = GridSample<{options}>(x, grid)", samples, 20)


def test_deformable_attention_samples_its_heads_where_they_lie():
    body = """turned = Transpose<perm = [0, 2, 1]>(x)  maps = Reshape(turned, shape)
        y = GridSample(maps, grid)"""
    signature = "(float[2, 20, 24] x, float[6, 5, 4, 2] grid) => (float[6, 8, 5, 4] y)"
    model = checked(parsed(signature, body, 20, shape=[6, 8, 4, 5]))
    assert primitives(model)[0] == "grid_sample"


def test_points_far_outside_read_only_padding():
    signature = "(float[1, 1, 2, 2] x, float[1, 1, 5, 2] grid) => (float[1, 1, 1, 5] y)"
    model = hlprims.onnx.compile(parsed(signature, "y = GridSample(x, grid)", 20))
    grid = np.float32([[[[far, 0] for far in (np.inf, -np.inf, 3e38, -1e10, 2)]]])
    (y,) = model.run({"x": np.full((1, 1, 2, 2), np.inf, np.float32), "grid": grid})
    assert y.ravel().tolist() == [0] * 5


def test_an_affine_grid_of_any_size():
    signature = "(float[N, 2, 3] theta, float[N, 1, H, W] x) => (float[N, H, W, 2] y)"
    samples = [{"theta": normal(n, 2, 3), "x": normal(n, 1, h, 7)} for n, h in [(1, 2), (3, 20)]]
    checked_in_one_plan(signature, "size = Shape(x)  y = AffineGrid(theta, size)", samples, 20)


def test_a_deformable_convolution():
    signature = """(float[N, 16, H, W] x, float[N, 24, P, Q] offset, float[N, 12, P, Q] mask)
        => (float[N, 6, P, Q] y)"""
    body = """y = DeformConv<offset_group = 2, strides = [2, 1], dilations = [1, 2],
        pads = [1, 0, 1, 2]>(x, w, offset, b, mask)"""
    samples = [
        {"x": normal(n, 16, h, w), "offset": 2 * normal(n, 24, *out), "mask": normal(n, 12, *out)}
        for n, h, w in [(2, 3, 2), (3, 10, 13)]
        for out in [((h + 1) // 2, w)]
    ]
    samples[1]["offset"][0, 0, 0, 0] = NAN
    model = parsed(signature, body, 19, w=normal(6, 16, 3, 2), b=normal(6))
    agree(checked(model, **samples[0]), model, **samples[1])


def test_a_detectors_last_steps_in_a_bundle(tmp_path):
    body = """
        count = Shape<end = 1>(scores)  k = Min(count, many)  top, at = TopK(scores, k)
        best = Gather(boxes, at)  b = Unsqueeze(best, first)  s = Unsqueeze(top, both)
        kept = NonMaxSuppression(b, s, many, overlap, least)  numbers = Gather<axis = 1>(kept, last)
        places = Gather(at, numbers)  levels, firsts = Unique(top)  found = Gather(top, numbers)
        y = ScatterElements<reduction = "add">(scores, places, found)"""
    signature = """(float[B] scores, float[B, 4] boxes)
        => (float[B] y, int64[K] places, float[U] levels)"""
    numbers = {"many": [20], "first": [0], "both": [0, 1], "last": 2, "overlap": 0.1, "least": 5.0}
    model = parsed(signature, body, 18, **numbers)
    compiled = hlprims.onnx.compile(model, {"scores": (range(1, 301),)})
    net = hp.load(hp.build(compiled, tmp_path / "net", targets=[BEST]))
    for count, high in itertools.product((1, 7, 300), (3, 50)):
        agree(net, model, scores=integers(high, count, dtype=np.float32), boxes=boxes(count))


def test_the_mean_of_each_side_s_bins_is_one_tall_product():
    samples = [{"x": normal(*sizes, 4, 16)} for sizes in [(1, 300), (3, 7)]]
    signature, bins = "(float[N, P, 4, 16] x) => (float[] y)", np.arange(16, dtype=np.float32)
    compiled = checked_in_one_plan(signature, "y = MatMul(x, bins)", samples, bins=bins)
    assert {kernel.split()[1] for kernel in kernels(compiled)} == {"84x16:16"}
