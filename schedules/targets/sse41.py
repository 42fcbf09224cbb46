"""SSE4.1: no FMA, so a product needs a spare register. A block of 8 channels is two vectors."""

from hlprims.schedules.targets.target import SourceBlocking, Target

TARGET = Target(
    name="sse41",
    features="x86-64-linux-sse41",
    lanes=4,
    registers=16,
    fma=False,
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
    source=SourceBlocking(
        channel_block=8,
        conv=(3, 4),
        conv_weights_inputs=4,
        depthwise=(3, 2),
        max_pool=(4, 3, 3),
        avg_pool=(12, 6),
        bfloat16_pool_fewer=0,
        roi_pool=7,
    ),
)
