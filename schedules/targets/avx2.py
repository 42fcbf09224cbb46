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
    source=SourceBlocking(channel_block=8, conv=(3, 4)),
)
