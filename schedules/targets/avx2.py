"""AVX2 with FMA, as on Haswell, Zen and later: 16 registers of 8 lanes.

A tile of b broadcasts by v vectors takes b v + min(b, v) + 1 registers, and b + v loads feed its
b v multiply-adds. Two ports of four cycles' latency need at least 8 sums. With two or more vectors,
12 is the most that fits beside the operands.
"""

from hlprims.schedules.targets import sse41
from hlprims.schedules.targets.architectures import X86_64
from hlprims.schedules.targets.target import (
    Attention,
    Conv,
    ConvWeights,
    Depthwise,
    Gemm,
    Pool,
    Roi,
    Source,
    Streams,
    Target,
    Winograd,
)

TARGET = Target(
    name="avx2",
    architecture=X86_64,
    features="x86-64-linux-sse41-avx-f16c-fma-avx2",
    cpu_features=sse41.TARGET.cpu_features
    | {"sse4_2", "popcnt", "movbe", "lzcnt", "avx", "f16c", "fma", "avx2", "bmi1", "bmi2"},
    lanes=8,
    registers=16,
    fused_packs=(1,),
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
    broadcast_cost=0,  # A load port does it.
    l2_fetch=4,  # L2 gives about 16 bytes a cycle beside other work, and L3 half of that.
    l3_fetch=8,
    memory_fetch=13,  # One core draws about 16 GB/s.
    chains=9,  # With just 8, any hiccup stalls a port.
    conv=Conv(
        # 6 x 2 takes 15 registers, and 4 x 3 all 16. One vector is for layers of 8 channels, and
        # the widest tiles are for rows of a few pixels.
        tiles=((14, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=4,  # The loop's own three instructions are then lost among 48 multiply-adds.
        planar_tiles=((12, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
    ),
    conv_weights=ConvWeights(
        # The same 12 sums. Either kind of channel can be the vectors, so one broadcast is no use.
        tiles=((14, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6)),
    ),
    # A band has a few dozen patches, so more than 8 in a tile would leave a large remainder.
    winograd=Winograd(tiles=((8, 1), (6, 2), (4, 3), (3, 4)), unroll=2),
    depthwise=Depthwise(
        pixels=8,  # 8 sums, a row of 3 weights and the 3 elements that neighbours share.
        planar_rows=(8, 4),  # Beside all 9 weights and 3 elements there is room for 4 sums.
        registers=(16, 16),  # An FMA needs none of its own.
        gradient_pixels=7,  # Beside 10 sums only two or three fit, but a single row has 4 sums.
        unrolled_taps=9,  # A weight can be the memory operand of an FMA.
    ),
    gemm=Gemm(
        # Convolution's tiles, but each row takes a pointer, and x86 has only about 12 to give.
        tiles=((12, 1), (6, 2), (4, 3), (3, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=2,  # K is often short, or odd, so more would seldom divide it.
        dots=((8, 1), (6, 2), (4, 3)),  # 4 x 3 + 3 + 1 = 16.
    ),
    # Five windows of three taps hold 7 columns, 5 results and the mask for NaN: 13 registers.
    pool=Pool(pixels=5),
    # Eight maxima hide each other's latency, and leave registers to look for NaN.
    roi=Roi(vectors=8),
    # GEMM's tiles. 4 x 3 divides a head of 64, and 6 x 2 wastes fewer lanes on a last few queries.
    attention=Attention(tiles=((12, 1), (6, 2), (4, 3)), row_vectors=8),
    # A long chain on more than two vectors spills. Eight sums keep up with two loads a cycle.
    streams=Streams(vectors=2, sums=8),
    source=Source(
        conv=((3, 1), (3, 2), (3, 3), (3, 4)),  # 12 sums, 3 broadcasts and one weight.
        conv_weights_inputs=4,  # 3 taps by 4 channels are 12 sums.
        depthwise=(4, 3),  # 12 sums, a weight and an element.
        max_pool=(4, 3, 3),
        avg_pool=(12, 6),
        roi_blocks=7,
    ),
)
