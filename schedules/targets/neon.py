"""NEON, which every 64-bit Arm CPU has: 32 registers of 4 lanes, and a multiply-add by lane.

A broadcast is a plain load into one lane, so a tile of b broadcasts by v vectors takes
b v + min(b, v) + 1 registers, and b + v loads feed its b v multiply-adds. Neoverse V1 has four
pipes, so it needs 16 sums for a latency of four cycles, and it loads three registers in a cycle.
6 x 4 has 24 sums in 29 registers, and 10 loads for six cycles. A step reads one line of weights.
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
    l2_fetch=2,  # AVX2's bytes in a cycle, for a vector of half the size.
    l3_fetch=4,
    memory_fetch=7,
    chains=16,
    conv=Conv(
        tiles=((16, 1), (12, 2), (8, 3), (6, 4), (5, 5), (4, 6), (3, 7), (3, 8)),
        unroll=4,
        planar_tiles=((16, 1), (12, 2), (8, 3), (6, 4), (5, 5), (4, 6), (3, 7), (3, 8)),
    ),
    conv_weights=ConvWeights(tiles=((14, 1), (8, 2), (7, 3), (6, 4), (5, 5), (4, 6))),
    winograd=Winograd(tiles=((12, 1), (12, 2), (8, 3), (6, 4)), unroll=2),
    depthwise=Depthwise(
        pixels=8,
        planar_rows=(8, 6),
        registers=(32, 32),
        gradient_pixels=7,
        unrolled_taps=9,
    ),
    gemm=Gemm(
        tiles=((16, 1), (12, 2), (8, 3), (6, 4), (5, 5), (4, 6), (3, 7), (3, 8)),
        unroll=2,
        dots=((8, 1), (6, 2), (6, 3), (6, 4)),
    ),
    pool=Pool(pixels=5),
    roi=Roi(vectors=8),
    attention=Attention(tiles=((16, 1), (12, 2), (8, 3), (6, 4)), row_vectors=8),
    streams=Streams(vectors=4, sums=8),
)
