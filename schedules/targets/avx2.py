"""AVX2 with FMA, as on Haswell, Zen and later: 16 registers of 8 lanes.

A tile of b broadcasts by v vectors takes b v + min(b, v) + 1 registers, and b + v loads feed its
b v multiply-adds. Two ports of four cycles' latency need at least 8 sums, and 12 is the most that
fits beside its operands.
"""

from hlprims.schedules.targets import sse41
from hlprims.schedules.targets.target import (
    Conv,
    ConvWeights,
    Depthwise,
    Gemm,
    Pool,
    Roi,
    Target,
    Winograd,
)

TARGET = Target(
    name="avx2",
    features="x86-64-linux-sse41-avx-f16c-fma-avx2",
    cpu_features=sse41.TARGET.cpu_features
    | {"sse4_2", "popcnt", "movbe", "lzcnt", "avx", "f16c", "fma", "avx2", "bmi1", "bmi2"},
    lanes=8,
    registers=16,
    fused_packs=(1,),
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
    broadcast_cost=0,  # A load port does it.
    fetch_cost=(4, 8),
    source_block=8,
    conv=Conv(
        # 6 x 2 takes 15 registers, and 4 x 3 all 16. One vector is for layers of 8 channels, and
        # the widest tiles are for rows of a few pixels.
        tiles=((14, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=4,  # The loop's own three instructions are then lost among 48 multiply-adds.
        planar_tiles=((12, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        source=((3, 1), (3, 2), (3, 3), (3, 4)),
    ),
    conv_weights=ConvWeights(
        tiles=((14, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6)),
        aliasing_channels=256,  # A vector is half a cache line, so a miss has little time to hide.
        source_inputs=4,
    ),
    # A band has a few dozen patches, so more than 8 in a tile would leave a large remainder.
    winograd=Winograd(tiles=((8, 1), (6, 2), (4, 3), (3, 4)), unroll=2),
    depthwise=Depthwise(
        pixels=8,  # 8 sums, a row of 3 weights and the 3 elements that neighbours share.
        planar_rows=(8, 4),  # Beside all 9 weights and 3 elements there is room for 4 sums.
        unrolled_taps=9,  # A weight can be the memory operand of an FMA.
        source=(4, 3),
    ),
    gemm=Gemm(
        tiles=((12, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=2,
        dots=((8, 1), (6, 2), (4, 3)),  # 4 x 3 + 3 + 1 = 16.
    ),
    # Five windows of three taps load seven columns, and no result outlives its store.
    pool=Pool(pixels=(5, 4, 3), source_max=(4, 3, 3), source_avg=(12, 6)),
    # Eight maxima hide each other's latency, and leave registers to look for NaN.
    roi=Roi(vectors=8, source_blocks=7),
)
