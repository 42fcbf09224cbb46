"""Operators on boxes."""

from collections.abc import Sequence

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.kernels import RoiAlign, RoiPool
from hlprims.onnx.operators.table import operator
from hlprims.problems.checks import one_of
from hlprims.problems.roi import END_OF_LIST

_METHODS = {"avg": "bilinear", "max": "max"}
_COORDINATES = ("half_pixel", "output_half_pixel")


@operator("NonMaxSuppression")
def _non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    given = max_output_boxes_per_class, iou_threshold, score_threshold
    most, overlap, threshold = (each if each and 0 not in each.shape else None for each in given)
    zero = constant(0)
    return ops.suppress(
        boxes, scores, most or zero, overlap or zero, threshold, bool(center_point_box)
    )


def _rois(images: Value, boxes: Value) -> Value:
    """To the kernels an image of -1 ends the list, so it becomes one that they refuse as "-1"."""
    images = ops.cast(images, "float32")
    images = ops.where(ops.binary("equal", images, END_OF_LIST), constant(-1.5, "float32"), images)
    return ops.concat([images, ops.cast(boxes, "float32")], 1)


@operator("RoiAlign")
def _roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
) -> Value:
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    aligned = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    method = _METHODS[one_of("mode", mode, _METHODS)]
    op = RoiAlign((output_height, output_width), spatial_scale, sampling_ratio, aligned, method)
    return ops.apply(op, x, _rois(ops.unsqueeze(images, [1]), boxes))


@operator("MaxRoiPool")
def _max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1
) -> Value:
    op = RoiPool(tuple(pooled_shape), spatial_scale, edges="float")
    return ops.apply(op, x, _rois(*ops.split(rois, 1, [1, 4])))
