"""CPU deep-learning primitives, each defined once in Halide and compiled ahead of time."""

from hlprims import post, schedules
from hlprims.arrays import Blocked, constant
from hlprims.bundles.building import build
from hlprims.bundles.loading import load
from hlprims.plans import Plan
from hlprims.primitives.conv import conv, conv_transpose
from hlprims.primitives.conv_backward import conv_backward_data, conv_backward_weights
from hlprims.primitives.gemm import blocked_gemm, from_blocks, gemm, to_blocks
from hlprims.primitives.pool import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from hlprims.primitives.reorder import reorder
from hlprims.primitives.roi import roi_pool, roi_pool_backward
from hlprims.requests import plan, plan_all
from hlprims.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Blocked",
    "Plan",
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
    "reorder",
    "roi_pool",
    "roi_pool_backward",
    "schedules",
    "set_num_threads",
    "to_blocks",
]
