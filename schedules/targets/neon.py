"""NEON, which every 64-bit Arm CPU has: 32 registers of 4 lanes, and a multiply-add by lane.

A broadcast is a plain load into one lane, so a tile of b broadcasts by v vectors takes
b v + min(b, v) + 1 registers, and b + v loads feed its b v multiply-adds. Neoverse V1 has four
pipes, so it needs 16 sums for a latency of four cycles, and it loads three registers in a cycle.
6 x 4 has 24 sums in 29 registers, and 10 loads for six cycles. A step reads one line of weights.

LLVM loads vectors in pairs, and well ahead. Where those are the side that passes through one
register, as in 4 x 6, it spills for them. So a tile that is wider than tall has fewer sums.
"""

from hlprims.schedules.targets.architectures import AARCH64
from hlprims.schedules.targets.target import (
    Attention,
    Conv,
    ConvWeights,
    Depthwise,
    Gemm,
    Pool,
    Roi,
    Streams,
    Target,
    Winograd,
)

_TILES = ((16, 1), (12, 2), (8, 3), (6, 4), (4, 5), (3, 6), (3, 7), (2, 8))

TARGET = Target(
    name="neon",
    architecture=AARCH64,
    features="arm-64-linux",
    cpu_features=frozenset({"asimd"}),
    lanes=4,
    registers=32,
    fused_packs=(1,),
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
    broadcast_cost=0,  # The product reads the lane.
    l2_fetch=2,  # These are AVX2's bytes in a cycle, for a vector of half the size.
    l3_fetch=4,
    memory_fetch=7,
    chains=16,
    # Only a small tile has the registers to be unrolled, and only such a one needs it.
    conv=Conv(tiles=_TILES, unroll=2, planar_tiles=_TILES),
    conv_weights=ConvWeights(tiles=((14, 1), (8, 2), (7, 3), (6, 4), (4, 5), (3, 6))),
    # A band has a few dozen patches, so more than 12 in a tile would leave a large remainder.
    winograd=Winograd(tiles=((12, 1), (12, 2), (8, 3), (6, 4)), unroll=2),
    depthwise=Depthwise(
        pixels=8,  # With two vectors of channels, these are the 16 sums.
        planar_rows=(8, 6),  # 6 sums and 9 weights, and the elements that LLVM loads ahead.
        registers=(30, 28),  # No operand can stay in memory, and LLVM loads them in pairs.
        gradient_pixels=7,  # 10 sums, and a gradient and two elements for each pixel.
        unrolled_taps=9,  # All nine weights stay in registers.
    ),
    # There are 30 registers for pointers, so each row can have one.
    gemm=Gemm(tiles=_TILES, unroll=2, dots=((8, 1), (8, 2), (6, 3), (5, 4))),
    # Five windows of three taps load 7 columns. A longer tile would fit, but save few more loads.
    pool=Pool(pixels=5),
    # Four pipes of two cycles' latency need eight maxima.
    roi=Roi(vectors=8),
    attention=Attention(tiles=_TILES[:4], row_vectors=8),
    # Four vectors make a whole one of bytes. Eight sums keep up with the loads.
    streams=Streams(vectors=4, sums=8),
)
