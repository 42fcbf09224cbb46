"""SSE4.1: 16 registers of 4 lanes, no FMA, and no load that broadcasts.

A tile of b broadcasts by v vectors takes b v + min(b, v) + 1 registers, and one more for the
product. Instructions are the limit: a product is a copy, a multiply and an add, and a broadcast is
a load and a shuffle. So wide tiles, with few broadcasts, are the best.
"""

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
    name="sse41",
    architecture=X86_64,
    features="x86-64-linux-sse41",
    cpu_features=frozenset({"sse3", "ssse3", "sse4_1"}),
    lanes=4,
    registers=16,
    fused_packs=(),
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
    broadcast_cost=2 / 3,  # Its two instructions, against the three of a product.
    l2_fetch=1,  # A vector is a quarter of a cache line, and its arithmetic is slow beside it.
    l3_fetch=2,
    memory_fetch=3,
    chains=9,  # Two adders of four cycles' latency need 8, and with just 8 any hiccup stalls one.
    conv=Conv(
        # 2 x 6 takes all 16 registers, and shuffles two broadcasts for twelve products.
        tiles=((12, 1), (6, 2), (3, 3), (2, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=1,  # Unrolled, LLVM keeps several products in flight, and spills for them.
        planar_tiles=((12, 1), (6, 2), (3, 3), (2, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
    ),
    conv_weights=ConvWeights(
        # Up to 10 sums: with 12, the copy for each product would have no register to spare.
        tiles=((11, 1), (5, 2), (3, 3), (2, 4), (2, 5), (1, 6)),
    ),
    # Not unrolled, since that would hoist loads into registers that the tile needs.
    winograd=Winograd(tiles=((8, 1), (4, 2), (2, 3), (2, 4)), unroll=1),
    depthwise=Depthwise(
        pixels=6,  # 6 sums, 3 weights, 3 elements, and the products that LLVM keeps in flight.
        planar_rows=(7, 2),  # Beside 9 weights, an element and the products, 2 sums fit.
        # LLVM adds up a row's products as a tree. It takes 3 registers, or 5 if the row is long or
        # is read backward.
        registers=(13, 11),
        gradient_pixels=7,  # Beside 10 sums only one fits, but a single row has 4 sums.
        unrolled_taps=0,  # Nine weights do not fit beside the sums, and none is a memory operand.
    ),
    gemm=Gemm(
        # Not unrolled, so one register for the product is enough: 6 x 2 + 2 + 1 + 1 = 16.
        tiles=((12, 1), (6, 2), (3, 3), (2, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=1,
        dots=((8, 1), (5, 2), (3, 3)),  # Both operands are loaded, and each product copies one.
    ),
    # Five windows of three taps hold 7 columns, 5 results and the mask for NaN: 13 registers.
    pool=Pool(pixels=5),
    # Eight maxima hide each other's latency, and leave registers to look for NaN.
    roi=Roi(vectors=8),
    # Wide tiles, as in GEMM, since each broadcast is a shuffle.
    attention=Attention(tiles=((12, 1), (6, 2), (3, 3), (2, 4)), row_vectors=8),
    # Four vectors make a whole one of bytes. Eight sums keep up with two loads a cycle.
    streams=Streams(vectors=4, sums=8),
    source=Source(
        # A block is two vectors, which the source kernels compute in turn.
        conv=((3, 1), (3, 2), (3, 3), (3, 4)),  # AVX2's 12 sums, for half a block at a time.
        conv_weights_inputs=4,  # AVX2's, since there is no such kernel for SSE4.1.
        depthwise=(3, 2),  # 6 sums, for half a block at a time.
        max_pool=(4, 3, 3),
        avg_pool=(12, 6),
        roi_blocks=7,
    ),
)
