"""Every primitive and pass, registered once."""

from hlprims.registry import conv, gemm, pool, reorder, roi
from hlprims.registry.primitive import Primitive

PRIMITIVES: dict[str, Primitive] = {
    entry.name: entry
    for entry in (
        conv.CONV,
        conv.CONV_BACKWARD_DATA,
        conv.CONV_BACKWARD_WEIGHTS,
        pool.MAX_POOL,
        pool.MAX_POOL_BACKWARD,
        pool.AVG_POOL,
        pool.AVG_POOL_BACKWARD,
        gemm.GEMM,
        gemm.BLOCKED_GEMM,
        roi.ROI_POOL,
        roi.ROI_POOL_BACKWARD,
        reorder.REORDER,
    )
}
