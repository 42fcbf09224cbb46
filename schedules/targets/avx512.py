"""AVX-512 F, CD, VL, BW and DQ, as on Skylake servers, Zen 4 and later: 32 registers of 16 lanes.

A tile of b broadcasts by v vectors takes b v + min(b, v) + 1 registers, and b + v loads feed its
b v multiply-adds. 6 x 4 is the usual one: 29 registers, and 10 loads for 24 multiply-adds. 7 x 4
would need 33, and that one spill halves the speed.
"""

from hlprims.schedules.targets import avx2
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
    name="avx512",
    architecture=X86_64,
    features="x86-64-linux-sse41-avx-f16c-fma-avx2-avx512-avx512_skylake",
    cpu_features=avx2.TARGET.cpu_features
    | {"avx512f", "avx512cd", "avx512vl", "avx512bw", "avx512dq"},
    lanes=16,
    registers=32,
    fused_packs=(1,),
    l1_bytes=32 << 10,
    l2_bytes=1024 << 10,
    broadcast_cost=0,  # A load port does it.
    l2_fetch=4,  # L2 gives about 32 bytes a cycle beside other work, and L3 half of that.
    l3_fetch=8,
    memory_fetch=28,  # One of Intel's server cores draws about 12 GB/s.
    chains=9,  # Two ports of four cycles' latency need 8, and with just 8 any hiccup stalls one.
    conv=Conv(
        # 14 x 2 takes 31 registers and divides rows of 14, 28 and 56. Past 16 pixels the code
        # grows and nothing is gained.
        tiles=((16, 1), (14, 2), (9, 3), (6, 4), (5, 5), (4, 6), (3, 7), (3, 8)),
        unroll=4,  # 96 multiply-adds, which still fit the cache of decoded instructions.
        planar_tiles=((12, 1), (12, 2), (9, 3), (6, 4), (5, 5), (4, 6), (3, 7), (3, 8)),
    ),
    conv_weights=ConvWeights(
        # Each broadcast may take a pointer. Past 6 of them LLVM loads them all first, so they must
        # fit at once: 7 x 3 + 7 + 3 = 31.
        tiles=((14, 1), (8, 2), (7, 3), (6, 4), (5, 5), (4, 6)),
    ),
    winograd=Winograd(
        # 12 x 2 holds all the patches of a 14 x 14 map, so that its weights stream evenly.
        tiles=((12, 1), (12, 2), (8, 3), (6, 4)),
        unroll=2,
        filter_cost=14,  # A block of such long vectors outgrows L1, and each store takes a cycle.
    ),
    depthwise=Depthwise(
        pixels=8,  # Enough sums to hide the latency. The other registers go to more channels.
        planar_rows=(8, 6),  # 6 sums and 9 weights, and the elements that LLVM loads ahead.
        registers=(32, 32),  # An FMA needs none of its own.
        gradient_pixels=7,  # 10 sums, and a gradient and two elements for each pixel.
        unrolled_taps=9,  # All nine weights stay in registers.
    ),
    gemm=Gemm(
        # Each row of a tile takes a pointer, and x86 has only about 12 to give. Rows of 5 to 8
        # vectors are only for products with fewer than 4 rows.
        tiles=((12, 1), (12, 2), (8, 3), (6, 4), (3, 5), (3, 6), (3, 7), (3, 8)),
        unroll=2,  # K is often short, or odd, so more would seldom divide it.
        dots=((8, 1), (6, 2), (6, 3), (6, 4)),  # Each line is a stream, and 10 are plenty.
    ),
    # Five windows of three taps load 7 columns. A longer tile would fit, but save few more loads.
    pool=Pool(pixels=5),
    # Eight maxima hide each other's latency.
    roi=Roi(vectors=8),
    # GEMM's tiles. One vector is 16 queries, so short sequences need the narrow ones.
    attention=Attention(tiles=((12, 1), (12, 2), (8, 3), (6, 4)), row_vectors=8),
    # Two vectors are two cache lines. Eight sums keep up with two loads a cycle.
    streams=Streams(vectors=2, sums=8),
    source=Source(
        conv=((15, 1), (10, 2), (7, 3), (6, 4)),  # 31 // (blocks + 1) pixels.
        conv_weights_inputs=8,  # 3 taps by 8 channels are 24 sums.
        depthwise=(6, 4),  # 24 sums, a weight and an element.
        max_pool=(16, 9, 6),
        avg_pool=(24, 12),
        roi_blocks=15,
        bfloat16_fewer=4,
    ),
)
