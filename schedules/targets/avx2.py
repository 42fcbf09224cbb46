"""AVX2 with FMA: Haswell, Zen and later."""

from hlprims.schedules.targets.target import SourceBlocking, Target

TARGET = Target(
    name="avx2",
    features="x86-64-linux-sse41-avx-f16c-fma-avx2",
    lanes=8,
    registers=16,
    fma=True,
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
    source=SourceBlocking(
        channel_block=8,
        conv=(3, 4),
        conv_weights_inputs=4,
        depthwise=(4, 3),
        max_pool=(4, 3, 3),
        avg_pool=(12, 6),
        bfloat16_pool_fewer=0,
        roi_pool=7,
    ),
)
