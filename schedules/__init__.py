"""How each algorithm runs.

Each primitive has a folder. Its knobs, their limits and the rule that chooses them need no Halide,
and its loop nests do. `targets` holds the numbers that the rules choose from.
"""

from hlprims.schedules.attention.rows import AttentionRowSchedule
from hlprims.schedules.attention.tiles import AttentionSchedule
from hlprims.schedules.conv.depthwise import DepthwiseSchedule
from hlprims.schedules.conv.depthwise_planar import DepthwisePlanarSchedule
from hlprims.schedules.conv.depthwise_weights import (
    DepthwisePlanarWeightsSchedule,
    DepthwiseWeightsSchedule,
)
from hlprims.schedules.conv.direct import ConvSchedule
from hlprims.schedules.conv.planar import PlanarSchedule
from hlprims.schedules.conv.subpixel import SubpixelSchedule
from hlprims.schedules.conv.weights import ConvWeightsSchedule
from hlprims.schedules.conv.winograd import PolyphaseSchedule, WinogradSchedule
from hlprims.schedules.conv.winograd_weights import WinogradWeightsSchedule
from hlprims.schedules.custom import CustomSchedule
from hlprims.schedules.elementwise.knobs import ElementwiseSchedule
from hlprims.schedules.fusion.knobs import FusionSchedule
from hlprims.schedules.gemm.dots import DotSchedule
from hlprims.schedules.gemm.low_bit import LowBitPanelSchedule, LowBitSchedule
from hlprims.schedules.gemm.tiles import GemmSchedule
from hlprims.schedules.grid_sample.knobs import GridSampleSchedule
from hlprims.schedules.pool.direct import DirectPoolSchedule
from hlprims.schedules.pool.scatter import ScatterSchedule
from hlprims.schedules.pool.windows import PoolSchedule
from hlprims.schedules.quantize.knobs import QuantizeSchedule
from hlprims.schedules.recurrence.knobs import RecurrenceSchedule
from hlprims.schedules.reduction.knobs import NormSchedule, ReduceSchedule, SoftmaxSchedule
from hlprims.schedules.reorder.knobs import CopySchedule
from hlprims.schedules.resize.knobs import ResizeSchedule
from hlprims.schedules.roi.knobs import RoiAlignSchedule, RoiSchedule
from hlprims.schedules.take.knobs import TakeSchedule

__all__ = [
    "AttentionRowSchedule",
    "AttentionSchedule",
    "ConvSchedule",
    "ConvWeightsSchedule",
    "CopySchedule",
    "CustomSchedule",
    "DepthwisePlanarSchedule",
    "DepthwisePlanarWeightsSchedule",
    "DepthwiseSchedule",
    "DepthwiseWeightsSchedule",
    "DirectPoolSchedule",
    "DotSchedule",
    "ElementwiseSchedule",
    "FusionSchedule",
    "GemmSchedule",
    "GridSampleSchedule",
    "LowBitPanelSchedule",
    "LowBitSchedule",
    "NormSchedule",
    "PlanarSchedule",
    "PolyphaseSchedule",
    "PoolSchedule",
    "QuantizeSchedule",
    "RecurrenceSchedule",
    "ReduceSchedule",
    "ResizeSchedule",
    "RoiAlignSchedule",
    "RoiSchedule",
    "ScatterSchedule",
    "SoftmaxSchedule",
    "SubpixelSchedule",
    "TakeSchedule",
    "WinogradSchedule",
    "WinogradWeightsSchedule",
]
