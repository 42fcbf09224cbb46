"""AVX-512 with BF16, as on Sapphire Rapids, Zen 4 and later: dot products of two bfloat16.

A pair is as wide as a float32, so AVX-512's tiles hold as they are. Only bfloat16 products are
compiled for this target. The older ones widen their operands, and run float32's kernels.
"""

from dataclasses import replace

from hlprims.schedules.targets import avx512_vnni

TARGET = replace(
    avx512_vnni.TARGET,
    name="avx512_bf16",
    cpu_features=avx512_vnni.TARGET.cpu_features | {"avx512_bf16"},
    base=avx512_vnni.TARGET,
    own_types=("bfloat16",),
    # On Intel's CPUs the instruction multiplies half as many numbers in a cycle as float32's FMA.
    wins_on=("amd",),
    chains=13,  # Two ports of six cycles' latency need 12 sums.
)
