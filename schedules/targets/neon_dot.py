"""NEON with `sdot`, as on Cortex-A55, A76, Neoverse and later: dot products of four bytes.

It has the pipes of a multiply-add, and a pack of operands is as wide as a float32. So NEON's tiles
hold as they are, and a step does four times the work. Only products of bytes are compiled for it.
"""

from dataclasses import replace

from hlprims.schedules.targets import neon

TARGET = replace(
    neon.TARGET,
    name="neon_dot",
    features=f"{neon.TARGET.features}-arm_dot_prod",
    cpu_features=neon.TARGET.cpu_features | {"asimddp"},
    base=neon.TARGET,
    own_types=("uint8", "int8"),
    fused_packs=(1, 4),
)
