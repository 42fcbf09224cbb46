"""SSE4.1: 16 registers of 4 lanes, no FMA, and no load that broadcasts.

A tile of b broadcasts by v vectors takes b v + min(b, v) + 1 registers, and one more for the
product. Instructions are the limit: a product is a copy, a multiply and an add, and a broadcast is
a load and a shuffle. So wide tiles, with few broadcasts, are the best.
"""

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
    name="sse41",
    features="x86-64-linux-sse41",
    cpu_features=frozenset({"sse3", "ssse3", "sse4_1"}),
    lanes=4,
    registers=16,
    fused_packs=(),
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
    broadcast_cost=2 / 3,
    fetch_cost=(1, 4),
    source_block=8,  # Two vectors, which the source kernels compute in turn.
    conv=Conv(
        # 2 x 6 takes all 16 registers, and shuffles two broadcasts for twelve products.
        tiles=((12, 1), (6, 2), (3, 3), (2, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=1,  # Unrolled, LLVM keeps several products in flight, and spills for them.
        planar_tiles=((12, 1), (6, 2), (3, 3), (2, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        source=((3, 1), (3, 2), (3, 3), (3, 4)),
    ),
    conv_weights=ConvWeights(
        # Each leaves a register or two over. The channels of most layers divide by them.
        tiles=((11, 1), (5, 2), (3, 3), (2, 4), (2, 5), (1, 6)),
        aliasing_channels=256,
        source_inputs=4,
    ),
    # Not unrolled, since that would hoist loads into registers that the tile needs.
    winograd=Winograd(tiles=((8, 1), (4, 2), (2, 3), (2, 4)), unroll=1),
    depthwise=Depthwise(
        pixels=6,  # 6 sums, 3 weights, 3 elements, and the products that LLVM keeps in flight.
        planar_rows=(7, 2),  # Beside 9 weights, an element and the products, 2 sums fit.
        unrolled_taps=0,  # Nine weights do not fit beside the sums, and none is a memory operand.
        source=(3, 2),
    ),
    gemm=Gemm(
        # Not unrolled, so one register for the product is enough: 6 x 2 + 2 + 1 + 1 = 16.
        tiles=((12, 1), (6, 2), (3, 3), (2, 4), (2, 5), (2, 6), (1, 7), (1, 8)),
        unroll=1,
        dots=((8, 1), (5, 2), (3, 3)),  # Both operands are loaded, and each product copies one.
    ),
    # Five windows of three taps load seven columns, and no result outlives its store.
    pool=Pool(pixels=(5, 4, 3), source_max=(4, 3, 3), source_avg=(12, 6)),
    # Eight maxima hide each other's latency, and leave registers to look for NaN.
    roi=Roi(vectors=8, source_blocks=7),
)
