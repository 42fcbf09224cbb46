"""Each target's numbers."""

from hlprims.schedules.targets import avx2, avx512, generic, sse41
from hlprims.schedules.targets.target import Target

TARGETS = {module.TARGET.name: module.TARGET for module in (generic, sse41, avx2, avx512)}

__all__ = ["TARGETS", "Target"]
