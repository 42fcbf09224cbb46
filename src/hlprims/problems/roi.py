"""Pooling over regions of interest, forward and backward."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from hlprims.problems import notation
from hlprims.problems.checks import one_of, whole
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import LAYOUTS, Tensor
from hlprims.problems.types import FLOATS

METHODS = ("max", "bilinear")
EDGES = ("exact", "float")
END_OF_LIST = -1
MAX_SIDE = 2**24
"""The limit on a side of the image or the bins, up to which float32 holds every position."""
MAX_SAMPLING_RATIO = 256

_TYPICAL = {"boxes": 256, "ih": 48, "iw": 48}


@dataclass(frozen=True)
class RoiPool(Problem):
    channels: int
    size: tuple[int, int]
    """The image's height and width."""
    bins: tuple[int, int]
    boxes: int
    method: str = "max"
    edges: str = "exact"
    spatial_scale: float = 1.0
    indices: bool = False
    layout: str = "plain"
    dtype: str = "float32"
    dynamic: tuple[str, ...] = field(default=("mb", "boxes"), kw_only=True)

    backward: ClassVar[bool] = False
    checks_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        one_of("method", self.method, METHODS)
        one_of("edges", self.edges, EDGES)
        one_of("layout", self.layout, LAYOUTS)
        one_of("dtype", self.dtype, FLOATS)
        if not 0 < self.spatial_scale <= float(np.finfo(np.float32).max):
            raise ValueError(f"spatial_scale must be positive and finite, not {self.spatial_scale}")
        if self.indices and self.method != "max":
            raise ValueError(f"method {self.method!r} has no indices; only 'max' has")
        if not all((self.channels, *self.size)):
            raise ValueError("the maps are empty; only the batch and the boxes may be")
        if any(side > MAX_SIDE for side in (*self.size, *self.bins)):
            raise ValueError(f"a side of the map or of output_size must be at most {MAX_SIDE}")
        self.check_sizes()

    @classmethod
    def parse(cls, text: str, spatial_scale: str | float, **options: Any) -> Self:
        keys = ("mb", "ic", "ih", "iw", "oh", "ow", "rois")
        given = notation.parse_entries(text, keys, required=("ic", "ih", "oh", "rois"))
        size, bins = ((given[s + "h"], given.get(s + "w", given[s + "h"])) for s in "io")
        options |= {"spatial_scale": float(spatial_scale), "batch": given.get("mb", 2)}
        return cls(given["ic"], size, bins, given["rois"], **options)

    def __str__(self) -> str:
        (ih, iw), (oh, ow) = self.size, self.bins
        words = [f"mb{self.batch}ic{self.channels}_ih{ih}iw{iw}_oh{oh}ow{ow}_rois{self.boxes}"]
        words += [self.layout, self.dtype, self.method]
        words += ["float edges"] * (self.edges == "float") + ["indices"] * self.indices
        return " ".join(words + [f"scale {self.spatial_scale:g}"] * (self.spatial_scale != 1))

    @property
    def rois(self) -> Tensor:
        return Tensor("rois", (self.boxes, 5), labels=("boxes",), casts=True)

    def src(self, name: str) -> Tensor:
        shape = (self.batch, self.channels, *self.size)
        return Tensor(name, shape, self.layout, self.dtype, ("mb", "ic", "ih", "iw"))

    def pooled(self, name: str) -> Tensor:
        shape = (self.boxes, self.channels, *self.bins)
        dtype = "int64" if name == "indices" else self.dtype
        return Tensor(name, shape, self.layout, dtype, ("boxes", "oc"))

    def _inputs(self) -> tuple[Tensor, ...]:
        return self.src("x"), self.rois

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.pooled("y"), *[self.pooled("indices")] * self.indices)

    def resized(self, sizes: Mapping[str, int]) -> Self:
        size = (sizes.get("ih", self.size[0]), sizes.get("iw", self.size[1]))
        boxes = sizes.get("boxes", self.boxes)
        return replace(self, size=size, boxes=boxes, batch=sizes.get("mb", self.batch))

    def with_dynamic_sizes(self) -> Self:
        return replace(self, dynamic=(*self.dynamic, "ih", "iw"))

    def _typical(self, label: str) -> int:
        return _TYPICAL.get(label, 1)

    def check_values(self, arrays: Mapping[str, Any]) -> None:
        with np.errstate(over="ignore"):
            rois = np.asarray(arrays["rois"], np.float32)
        (ends,) = np.nonzero(rois[:, 0] == END_OF_LIST)
        rois = rois[: ends[0]] if len(ends) else rois
        images = rois[:, 0]
        known = (images >= 0) & (images < self.batch) & (images == np.floor(images))
        if not known.all():
            row = known.argmin()
            raise ValueError(
                f"rois[{row}] names image {images[row]:g}, but the batch has {self.batch}; "
                f"each row is (image, x1, y1, x2, y2), and image {END_OF_LIST} ends the list"
            )
        if not np.isfinite(rois).all():
            row = np.isfinite(rois).all(1).argmin()
            raise ValueError(f"rois[{row}] must be finite in float32, not {rois[row].tolist()}")


@dataclass(frozen=True)
class RoiAlign(RoiPool):
    """Each bin is the mean of a grid of bilinear samples, or with "max" their largest term."""

    method: str = "bilinear"
    sampling_ratio: int = 0
    """The samples along a side of a bin. With 0 it is the bin's length, rounded up."""
    aligned: bool = True
    """Whether elements lie at the centres of pixels, and a box may be smaller than one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("sampling_ratio", self.sampling_ratio, 0, MAX_SAMPLING_RATIO)

    def __str__(self) -> str:
        words = [f"sampling_ratio={self.sampling_ratio}", *["aligned"] * self.aligned]
        return (
            super()
            .__str__()
            .replace(self.method, " ".join([*["max"] * (self.method == "max"), *words]))
        )


@dataclass(frozen=True)
class RoiPoolBackward(RoiPool):
    backward: ClassVar[bool] = True

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.pooled("dy"), self.rois, *[self.pooled("indices")] * (self.method == "max"))

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.src("dx"),)
