"""AVX-512 F, CD, VL, BW and DQ: Skylake servers, Zen 4 and later."""

from hlprims.schedules.targets.target import SourceBlocking, Target

TARGET = Target(
    name="avx512",
    features="x86-64-linux-sse41-avx-f16c-fma-avx2-avx512-avx512_skylake",
    lanes=16,
    registers=32,
    fma=True,
    l1_bytes=32 << 10,
    l2_bytes=1024 << 10,
    source=SourceBlocking(
        channel_block=16,
        conv=(6, 4),
        conv_weights_inputs=8,
        depthwise=(6, 4),
        max_pool=(16, 9, 6),
        avg_pool=(24, 12),
        bfloat16_pool_fewer=4,
        roi_pool=15,
    ),
)
