"""CPU deep-learning primitives, each defined once in Halide and compiled ahead of time."""

import pkgutil
from typing import TYPE_CHECKING

from hlprims import post, schedules
from hlprims.engine.arrays import Blocked, Quantized, constant
from hlprims.engine.plans import Plan
from hlprims.engine.requests import plan, plan_all
from hlprims.ops.attention.functions import attention
from hlprims.ops.conv.functions import conv, conv_transpose
from hlprims.ops.conv.gradients import conv_backward_data, conv_backward_weights
from hlprims.ops.elementwise.functions import elementwise
from hlprims.ops.fusion.functions import fuse
from hlprims.ops.gemm.functions import blocked_gemm, from_blocks, gemm, to_blocks
from hlprims.ops.norm.functions import group_norm, layer_norm
from hlprims.ops.pool.functions import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from hlprims.ops.quantize.functions import quantize
from hlprims.ops.reduce.functions import reduce
from hlprims.ops.reorder.functions import reorder
from hlprims.ops.resize.functions import resize
from hlprims.ops.roi.functions import roi_align, roi_pool, roi_pool_backward
from hlprims.ops.softmax.functions import softmax
from hlprims.runtime import locks
from hlprims.runtime.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from hlprims.bundles.building import build
    from hlprims.bundles.loading import load
else:

    def __getattr__(name):
        """Bundles bring in the graph and a toolchain, so they are imported at their first use."""
        module = {"build": "building", "load": "loading"}.get(name)
        if not module:
            raise AttributeError(f"module 'hlprims' has no attribute {name!r}")
        with locks.no_fork:
            return pkgutil.resolve_name(f"hlprims.bundles.{module}:{name}")

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "Blocked",
    "Plan",
    "Quantized",
    "attention",
    "avg_pool",
    "avg_pool_backward",
    "blocked_gemm",
    "build",
    "constant",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "elementwise",
    "from_blocks",
    "fuse",
    "gemm",
    "get_num_threads",
    "group_norm",
    "layer_norm",
    "load",
    "max_pool",
    "max_pool_backward",
    "plan",
    "plan_all",
    "post",
    "quantize",
    "reduce",
    "reorder",
    "resize",
    "roi_align",
    "roi_pool",
    "roi_pool_backward",
    "schedules",
    "set_num_threads",
    "softmax",
    "to_blocks",
]
