"""AVX-512 with VNNI, as on Ice Lake, Zen 4 and later: dot products of four bytes, or of two int16.

Each is one instruction with the ports and nearly the latency of an FMA, and a pack of operands is
as wide as a float32. So AVX-512's tiles hold as they are, 6 x 4 and 14 x 2, and a step does two or
four times the work. Only integer products are compiled for this target.
"""

from dataclasses import replace

from hlprims.schedules.targets import avx512

TARGET = replace(
    avx512.TARGET,
    name="avx512_vnni",
    # Halide emits these dot products only for a whole generation. Zen 4's asks least beside them.
    features=f"{avx512.TARGET.features}-avx512_cannonlake-avx512_zen4",
    cpu_features=avx512.TARGET.cpu_features
    | {"avx512_vnni", "avx512ifma", "avx512vbmi", "avx512_vbmi2", "avx512_bitalg"}
    | {"avx512_vpopcntdq", "gfni"},
    base=avx512.TARGET,
    own_types=("uint8", "int8", "int16"),
    avoids_sse4a=True,
    fused_packs=(1, 2, 4),
)
