"""CPU deep-learning primitives, each defined once in Halide and compiled ahead of time."""

from hlprims import post, schedules
from hlprims.bundles.building import build
from hlprims.bundles.loading import load
from hlprims.engine.arrays import Blocked, Quantized, constant
from hlprims.engine.plans import Plan
from hlprims.engine.requests import plan, plan_all
from hlprims.ops.conv.functions import conv, conv_transpose
from hlprims.ops.conv.gradients import conv_backward_data, conv_backward_weights
from hlprims.ops.gemm.functions import blocked_gemm, from_blocks, gemm, to_blocks
from hlprims.ops.pool.functions import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from hlprims.ops.quantize.functions import quantize
from hlprims.ops.reorder.functions import reorder
from hlprims.ops.roi.functions import roi_pool, roi_pool_backward
from hlprims.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Blocked",
    "Plan",
    "Quantized",
    "avg_pool",
    "avg_pool_backward",
    "blocked_gemm",
    "build",
    "constant",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "from_blocks",
    "gemm",
    "get_num_threads",
    "load",
    "max_pool",
    "max_pool_backward",
    "plan",
    "plan_all",
    "post",
    "quantize",
    "reorder",
    "roi_pool",
    "roi_pool_backward",
    "schedules",
    "set_num_threads",
    "to_blocks",
]
