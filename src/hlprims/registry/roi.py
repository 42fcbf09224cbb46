"""ROI pooling."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.roi import RoiPool, RoiPoolBackward
from hlprims.problems.tensor import Digit
from hlprims.references.roi import roi_pool, roi_pool_backward
from hlprims.registry.conv import LAYOUT
from hlprims.registry.job import Algorithm, Job
from hlprims.registry.pool import DTYPE, rounding
from hlprims.registry.primitive import Option, Primitive, small_integers
from hlprims.registry.reorder import packing
from hlprims.schedules.knobs.roi import RoiSchedule

_OPTIONS = {
    "layout": LAYOUT,
    "dtype": DTYPE,
    "method": Option("max", "max or bilinear"),
    "edges": Option("exact", "how the edges of bins are worked out: exact or float"),
    "spatial_scale": Option("1", "the factor from a box's coordinates to the map's"),
}


def _pack(job: Job) -> dict[str, Job]:
    roi, knobs = job.problem, job.knobs
    assert isinstance(roi, RoiPool) and isinstance(knobs, RoiSchedule)
    if not knobs.copies(roi, job.target):
        return {}
    tile = knobs.channels(roi, job.target) * knobs.span
    layout = (Digit(0), Digit(1, step=tile), Digit(2), Digit(3), Digit(1, size=tile))
    dynamic = tuple(label for label in roi.dynamic if label != "boxes")
    return {"x": packing(roi.maps("x"), layout, job.target, dynamic)}


def _sample(roi: RoiPool, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    """Put the corners of each box anywhere in the map."""
    arrays = small_integers(roi, rng)
    corners = np.sort(rng.random((roi.boxes, 2, 2)), axis=1)
    if roi.method == "max":
        corners *= (np.array(roi.size[::-1]) - 1) / roi.spatial_scale
    images = np.sort(rng.integers(roi.batch, size=roi.boxes)) if roi.batch else [-1] * roi.boxes
    arrays["rois"] = np.column_stack([images, corners.reshape(-1, 4)]).astype(np.float32)
    if "indices" in arrays:
        arrays["indices"] = rng.integers(-1, np.prod(roi.size), arrays["dy"].shape)
    return arrays


def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, RoiPool)
    return rounding(job) if job.problem.method == "bilinear" else 0


ROI_POOL = Primitive(
    "roi_pool",
    (Algorithm("direct", "roi.roi_pool", "roi.forward", RoiSchedule, _pack),),
    RoiPool.parse,
    _OPTIONS | {"indices": Option(False, "also find each maximum's place in its plane")},
    roi_pool,
    sample=_sample,
    tolerance=_tolerance,
)

ROI_POOL_BACKWARD = Primitive(
    "roi_pool_backward",
    (Algorithm("direct", "roi.roi_pool_backward", "roi.backward", RoiSchedule),),
    RoiPoolBackward.parse,
    _OPTIONS,
    roi_pool_backward,
    sample=_sample,
    tolerance=_tolerance,
)
