"""ROI pooling against the reference, against cases worked by hand, and against its own adjoint."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, X86, check, integers, job_of, needs, trial_of

import hlprims as hp
from hlprims.schedules import RoiSchedule

X = np.arange(1, 37, dtype=np.float32).reshape(1, 1, 6, 6)
PROBLEMS = [
    "mb2ic70ih9iw13oh3ow4rois9",
    "mb1ic32ih12oh7rois5",
    "mb3ic3ih1iw6oh1ow2rois6",
    "mb1ic144ih5oh2rois1",
]
PASSES = [
    ("roi_pool", {"edges": "float", "spatial_scale": 0.3}),
    ("roi_pool", {"indices": True, "spatial_scale": 1 / 16}),
    ("roi_pool", {"method": "bilinear"}),
    ("roi_pool_backward", {}),
    ("roi_pool_backward", {"method": "bilinear"}),
]


@pytest.mark.parametrize(("index", "which"), list(np.ndindex(len(PROBLEMS), len(PASSES))))
def test_problems(index, which):
    """Each pass meets every layout, target and type, both schedules, and run-time sizes."""
    (name, options), turn = PASSES[which], index + which
    options = options | {"layout": LAYOUTS[turn % 4], "dtype": ["float32", "bfloat16"][index // 2]}
    options |= {"schedule": "source" if index == 0 else None, "dynamic": index == 2}
    check(name, PROBLEMS[index], X86[turn % 3], **options)


def test_source_schedule():
    jobs = [job_of("roi_pool", "ic512ih8oh2rois1", isa, "source")[1] for isa in X86]
    assert [(job.knobs.vectors, job.knobs.passes) for job in jobs] == [(7, 2), (7, 1), (15, 1)]


def pooled(x, box, bins, **options):
    return hp.roi_pool(x, [[0, *box]], bins, **options).ravel().tolist()


@pytest.mark.parametrize(
    ("x", "box", "bins", "options", "expected"),
    [
        (X, (0, 0, 3, 3), 2, {}, [8, 10, 20, 22]),
        (X, (0, 0, 5, 1), 1, {"spatial_scale": 0.5}, [10]),
        (X, (-0.5, 0, 2, 0), (1, 4), {}, [0, 1, 2, 3]),
        (X, (0, 0, 0.49999997, 0), 1, {}, [1]),
        (-X, (4, 4, 9, 9), 2, {}, [-29, 0, 0, 0]),
        (X, (4, 4, 1, 1), 2, {}, [29] * 4),
        (X, (-3e38, -3e38, 2, 3e38), 2, {}, [0, 3, 0, 33]),
        (X, (0, 0, 1, 1), (2, 3), {"method": "bilinear"}, [1, 3.5, 6, 31, 33.5, 36]),
        (X, (0, 0, 1, 0.5), 1, {"method": "bilinear"}, [11]),
        (X, (-0.1, 0, 1.1, 0), (1, 3), {"method": "bilinear"}, [0, 3.5, 0]),
        (X, (1, 0, 0, 0), (1, 3), {"method": "bilinear"}, [6, 3.5, 1]),
    ],
)
def test_by_hand(x, box, bins, options, expected):
    assert pooled(x, box, bins, **options) == expected


def test_the_two_edge_rules():
    x = np.arange(128, dtype=np.float32).reshape(1, 1, 1, -1)
    assert pooled(x, (0, 0, 56, 0), (1, 7))[-1] == 56
    assert pooled(x, (0, 0, 56, 0), (1, 7), edges="float")[-1] == 57


@pytest.mark.parametrize(
    "options",
    [{"indices": True, "spatial_scale": 2}, {"edges": "float"}, {"method": "bilinear"}],
)
def test_boxes_of_any_size_anywhere(options):
    trial = trial_of("roi_pool", "mb1ic4ih7iw9oh3ow4rois400", **options)
    corners = [0, 0.25, 0.5, 1, 2.5, 8, 30, 2**31, 1e18, 3e38]
    corners = np.random.default_rng(0).choice([*corners, *np.negative(corners)], (400, 4))
    trial.arrays["rois"][:, 1:] = trial.inputs[1][:, 1:] = corners
    trial.check()
    assert trial.outputs[0].any()


@pytest.mark.parametrize("isa", X86)
def test_nan_ties_and_infinity(isa):
    needs(isa)
    x = np.full((6, 1, 2, 2), np.inf, np.float32)
    x.reshape(6, 4)[range(4), range(4)], x[5] = np.nan, -np.inf
    rois = [[image, 0, 0, 1, 1] for image in range(6)]
    y, indices = hp.roi_pool(x, rois, 1, return_indices=True, isa=isa)
    assert indices.ravel().tolist() == [0, 1, 2, 3, 0, 0]
    for result in (y, hp.roi_pool(x, rois, 1, isa=isa)):
        assert_array_equal(result.ravel(), [np.nan] * 4 + [np.inf, -np.inf])


def test_minus_one_ends_the_list():
    rois = np.array([[0, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [0, 0, 0, 1, 1], [9, np.nan, 0, 1, 1]])
    y, indices = hp.roi_pool(X, rois, 1, return_indices=True)
    assert (y.ravel().tolist(), indices.ravel().tolist()) == ([8, 0, 0, 0], [7, -1, -1, -1])
    assert hp.roi_pool(X, rois, 1, method="bilinear").ravel().tolist() == [18.5, 0, 0, 0]
    dy = np.ones_like(y)
    assert hp.roi_pool_backward(dy, rois, X.shape, indices=np.zeros_like(indices)).sum() == 1
    assert hp.roi_pool_backward(dy, rois, X.shape, method="bilinear").sum() == 1


def test_an_index_outside_the_map_passes_no_gradient():
    indices = np.array([35, 36, -1, 2**32, -(2**63), 35]).reshape(6, 1, 1, 1)
    dy = np.array([1, np.nan, np.nan, np.nan, np.nan, 2], np.float32).reshape(indices.shape)
    dx = hp.roi_pool_backward(dy, np.zeros((6, 5)), X.shape, indices=indices)
    assert dx.ravel().tolist() == [0] * 35 + [3]


def test_a_plan_takes_any_number_of_boxes():
    layer = hp.plan(hp.roi_pool, hp.constant(X), np.zeros((1, 5)), 2)
    for count in (0, 1, 11):
        y = layer(np.tile(np.int16([0, 0, 0, 3, 3]), (count, 1)))
        assert_array_equal(y.reshape(count, 4), np.tile([8, 10, 20, 22], (count, 1)))
    with pytest.raises(ValueError, match="names image 1"):
        layer(np.ones((11, 5), np.float32))
    dx = hp.roi_pool_backward(X[:0, :, :1, :1], np.zeros((0, 5)), X.shape, method="bilinear")
    assert_array_equal(dx, np.zeros_like(X))


@pytest.mark.parametrize(("method", "reach"), [("max", 8), ("bilinear", 1)])
def test_backward_is_the_adjoint_on_any_number_of_threads(method, reach, threads):
    rng = np.random.default_rng(0)
    x, dy = integers(2, 40, 7, 9), rng.normal(size=(12, 40, 3, 2)).astype(np.float32)
    rois = np.column_stack([rng.integers(2, size=12), rng.uniform(-0.2, 1.2, (12, 4)) * reach])
    y = hp.roi_pool(x, rois, (3, 2), method=method, return_indices=method == "max")
    y, indices = y if method == "max" else (y, None)
    results = []
    for count in (1, 3):
        threads(count)
        results.append(hp.roi_pool_backward(dy, rois, x.shape, indices=indices, method=method))
    assert_array_equal(*results)
    assert_allclose((results[0] * x).sum(dtype=float), (dy * y).sum(dtype=float), rtol=1e-5)


BOX = [[0, 0, 0, 3, 3]]


@pytest.mark.parametrize(
    ("rois", "options", "error", "message"),
    [
        ([[0, 0, 3, 3]], {}, ValueError, r"rois must have shape \(R, 5\)"),
        ([*BOX, [1, 0, 0, 3, 3]], {}, ValueError, r"rois\[1\] names image 1, but the batch has 1"),
        ([[-2, 0, 0, 3, 3]], {}, ValueError, "names image -2"),
        ([[0.5, 0, 0, 3, 3]], {}, ValueError, "names image 0.5"),
        ([[np.nan, 0, 0, 3, 3]], {}, ValueError, "names image nan"),
        ([[0, 0, np.inf, 3, 3]], {}, ValueError, r"rois\[0\] must be finite"),
        (np.array(BOX, complex), {}, TypeError, "rois must hold real numbers"),
        (BOX, {"method": "align"}, ValueError, "method must be one of"),
        (BOX, {"edges": "round"}, ValueError, "edges must be one of"),
        (BOX, {"spatial_scale": 0}, ValueError, "spatial_scale must be positive"),
        (BOX, {"method": "bilinear", "return_indices": True}, ValueError, "has no indices"),
        (BOX, {"schedule": RoiSchedule(17)}, ValueError, "vectors must be at most 16"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(rois, options, error, message):
    out = np.full((len(rois), 1, 2, 2), 7, np.float32)
    with pytest.raises(error, match=message):
        hp.roi_pool(X, rois, 2, out=out, **options)
    assert (out == 7).all()


def test_the_gradient_of_a_maximum_needs_its_indices():
    with pytest.raises(ValueError, match="needs indices="):
        hp.roi_pool_backward(X, BOX, X.shape)
