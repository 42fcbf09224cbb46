"""Each target's numbers."""

from hlprims.schedules.targets import avx2, avx512, generic, sse41
from hlprims.schedules.targets.target import Target

TARGETS = {t.name: t for t in (generic.TARGET, sse41.TARGET, avx2.TARGET, avx512.TARGET)}

__all__ = ["TARGETS", "Target"]
