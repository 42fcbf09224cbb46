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
    source=SourceBlocking(channel_block=16, conv=(6, 4)),
)
