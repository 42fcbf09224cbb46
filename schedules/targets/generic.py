"""Any x86-64 CPU: SSE4.1's schedules, on the instructions of SSE2."""

from dataclasses import replace

from hlprims.schedules.targets import sse41

TARGET = replace(sse41.TARGET, name="generic", features="x86-64-linux", cpu_features=frozenset())
