"""RoIAlign."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_models import agree, normal, parsed
from support import LAYOUTS, X86, trial_of

import hlprims as hp
import hlprims.onnx

RAMP = np.arange(36, dtype=np.float32).reshape(1, 1, 6, 6)


@pytest.mark.parametrize("ratio", "013")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_in_and_around_the_image(layout, ratio):
    turn = LAYOUTS.index(layout) + int(ratio)
    options = {"layout": layout, "sampling_ratio": ratio, "unaligned": bool(turn % 2)}
    options |= {"spatial_scale": "0.5", "dtype": "bfloat16" if turn == 3 else "float32"}
    options |= {"method": "max" if turn in (0, 3, 4) else "bilinear"}
    trial = trial_of("roi_align", "mb2ic20ih9iw12oh3ow2rois40", X86[turn % 3], **options)
    rois = trial.arrays["rois"].copy()
    rois[10:, 1:] = np.random.default_rng(0).uniform(-30, 50, (30, 4))
    rois[-2, 0] = -1
    trial.take(trial.arrays | {"rois": rois})
    trial.check()


def test_a_ramp_gives_the_centres_of_the_bins():
    assert_allclose(hp.roi_align(RAMP, [[0, 1, 1, 5, 5]], 2).ravel(), [10.5, 12.5, 22.5, 24.5])
    assert_allclose(hp.roi_align(RAMP, [[0, 1, 1, 1, 1]], 1, aligned=False).item(), 10.5)


def test_huge_boxes_take_no_longer_than_the_image():
    rois = [[0, -3e38, -3e38, 3e38, 3e38], [0, -1e9, 0, 1e9, 1], [0, 1e30, 1e30, 3e38, 3e38]]
    y = hp.roi_align(np.ones_like(RAMP), rois, 1).ravel()
    assert_allclose(y, [0, 8 / 2e9, 0], 1e-5, 1e-30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_size": 0}, "output_size must be at least 1"),
        ({"sampling_ratio": -1}, "sampling_ratio must be at least 0"),
        ({"sampling_ratio": 10**6}, "sampling_ratio must be at most 256"),
        ({"rois": [[1, 0, 0, 1, 1]]}, "names image 1, but the batch has 1"),
        ({"rois": [[0, 0, 1, 1]]}, r"rois must have shape \(R, 5\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        hp.roi_align(RAMP, **{"rois": [[0, 0, 0, 1, 1]], "output_size": 2} | arguments)


@pytest.mark.parametrize(("image", "corner"), [(2, 3), (-1, 3), (0, np.nan), (0, -np.inf)])
def test_a_model_refuses_a_wrong_box(image, corner):
    """Only the kernel sees these boxes, as in a call from C."""
    signature = "(float[2, 3, 6, 6] x, float[2, 4] boxes, int64[2] images) => (float[2, 3, 1, 1] y)"
    model = parsed(signature, "y = RoiAlign(x, boxes, images)")
    compiled, x = hlprims.onnx.compile(model), normal(2, 3, 6, 6)
    boxes, images = np.float32([[0, 0, 3, 3], [1, 1, 4, 3]]), np.int64([0, 1])
    agree(compiled, model, x=x, boxes=boxes, images=images)
    images[1], boxes[1, 3] = image, corner
    with pytest.raises(
        RuntimeError, match=f"{image} is no image, or a corner is not finite, in row 1"
    ):
        compiled.run({"x": x, "boxes": boxes, "images": images})
