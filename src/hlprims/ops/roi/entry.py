"""ROI pooling."""

from typing import Any

import numpy as np

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.generators.job import Job
from hlprims.ops.options import DTYPE, LAYOUT, rounding
from hlprims.ops.roi.reference import roi_align, roi_pool, roi_pool_backward
from hlprims.problems.roi import RoiAlign, RoiPool, RoiPoolBackward
from hlprims.schedules.roi.knobs import RoiAlignSchedule, RoiSchedule

_OPTIONS = {
    "layout": LAYOUT,
    "dtype": DTYPE,
    "method": Option("max", "max or bilinear"),
    "edges": Option("exact", "how the edges of bins are worked out: exact or float"),
    "spatial_scale": Option("1", "the factor from a box's coordinates to the map's"),
}


def _sample(roi: RoiPool, rng: Random) -> Sample:
    """Put the corners of each box anywhere in the image."""
    arrays = small_integers(roi, rng)
    corners = np.sort(rng.random((roi.boxes, 2, 2)), axis=1)
    if roi.method == "max" or isinstance(roi, RoiAlign):
        corners *= (np.array(roi.size[::-1]) - 1) / roi.spatial_scale
    images = np.sort(rng.integers(roi.batch, size=roi.boxes)) if roi.batch else [-1] * roi.boxes
    arrays["rois"] = np.column_stack([images, corners.reshape(-1, 4)]).astype(np.float32)
    if "indices" in arrays:
        arrays["indices"] = rng.integers(-1, np.prod(roi.size), arrays["dy"].shape)
    return arrays


def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, RoiPool)
    return (
        rounding(job)
        if job.problem.method == "bilinear" or isinstance(job.problem, RoiAlign)
        else 0
    )


ROI_POOL = register(
    Primitive(
        "roi_pool",
        (RoiSchedule,),
        RoiPool.parse,
        roi_pool,
        _OPTIONS | {"indices": Option(False, "also find each maximum's place in its plane")},
        sample=_sample,
        tolerance=_tolerance,
    )
)


def _parse_align(text: str, sampling_ratio: str, unaligned: bool, **options: Any) -> RoiAlign:
    return RoiAlign.parse(
        text, sampling_ratio=int(sampling_ratio), aligned=not unaligned, **options
    )


ROI_ALIGN = register(
    Primitive(
        "roi_align",
        (RoiAlignSchedule,),
        _parse_align,
        roi_align,
        {key: _OPTIONS[key] for key in ("layout", "dtype", "spatial_scale")}
        | {
            "sampling_ratio": Option(
                "0", "samples along a side of a bin, or 0 to go by its length"
            ),
            "method": Option("bilinear", "bilinear, or max for the largest term of any sample"),
            "unaligned": Option(False, "leave out the shift by half an element"),
        },
        sample=_sample,
        tolerance=_tolerance,
    )
)

ROI_POOL_BACKWARD = register(
    Primitive(
        "roi_pool_backward",
        (RoiSchedule,),
        RoiPoolBackward.parse,
        roi_pool_backward,
        _OPTIONS,
        sample=_sample,
        tolerance=_tolerance,
    )
)
