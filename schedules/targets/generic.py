"""Any other CPU: SSE4.1's schedules, on whatever 128-bit vectors the architecture has.

They use only 16 registers, since nothing here is tuned for a CPU with more.
"""

import platform
from dataclasses import replace

from hlprims.schedules.targets import sse41

_MACHINE = platform.machine()
_ARCHITECTURES = {"x86_64": "x86", "aarch64": "arm", "ppc64le": "powerpc", "riscv64": "riscv"}

TARGET = replace(
    sse41.TARGET,
    name="generic",
    features=f"{_ARCHITECTURES.get(_MACHINE, _MACHINE)}-64-linux",
    cpu_features=frozenset(),
    registers=16 if _MACHINE == "x86_64" else 32,
    fused_packs=() if _MACHINE == "x86_64" else (1,),
)
