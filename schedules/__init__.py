"""How each algorithm runs.

`knobs` holds each schedule's numbers, their limits and the rules that choose them, and needs no
Halide. The modules beside it hold the loop nests.
"""

from hlprims.schedules.knobs.conv import ConvSchedule
from hlprims.schedules.knobs.conv_weights import ConvWeightsSchedule
from hlprims.schedules.knobs.custom import CustomSchedule
from hlprims.schedules.knobs.depthwise import DepthwiseSchedule
from hlprims.schedules.knobs.depthwise_planar import DepthwisePlanarSchedule
from hlprims.schedules.knobs.depthwise_weights import (
    DepthwisePlanarWeightsSchedule,
    DepthwiseWeightsSchedule,
)
from hlprims.schedules.knobs.dots import DotSchedule
from hlprims.schedules.knobs.gemm import GemmSchedule
from hlprims.schedules.knobs.planar import PlanarSchedule
from hlprims.schedules.knobs.pool import PoolSchedule
from hlprims.schedules.knobs.roi import RoiSchedule
from hlprims.schedules.knobs.winograd import WinogradSchedule, WinogradWeightsSchedule

__all__ = [
    "ConvSchedule",
    "ConvWeightsSchedule",
    "CustomSchedule",
    "DepthwisePlanarSchedule",
    "DepthwisePlanarWeightsSchedule",
    "DepthwiseSchedule",
    "DepthwiseWeightsSchedule",
    "DotSchedule",
    "GemmSchedule",
    "PlanarSchedule",
    "PoolSchedule",
    "RoiSchedule",
    "WinogradSchedule",
    "WinogradWeightsSchedule",
]
