"""What this CPU can run, and how large its caches are."""

import functools
import os
import platform
from pathlib import Path

from hlprims.problems.checks import one_of
from hlprims.runtime import _native

ISAS = ("generic", "sse41", "avx2", "avx512")
"""In the order of the C runtime's numbers. Each includes those before it."""

_ON_CPU = ISAS[: _native.best_isa() + 1]


def usable_isas() -> tuple[str, ...]:
    """Return the instruction sets that CPUID and HLPRIMS_MAX_ISA allow, the best last."""
    if cap := os.environ.get("HLPRIMS_MAX_ISA", "").strip().lower():
        return _ON_CPU[: ISAS.index(one_of("HLPRIMS_MAX_ISA", cap, ISAS)) + 1]
    return _ON_CPU


def choose_isa(isa: str | None) -> str:
    """Return the best instruction set, or the one asked for if it can run here."""
    usable = usable_isas()
    if isa is None:
        return usable[-1]
    if isa not in usable:
        one_of("isa", isa, ISAS)
        cause = "HLPRIMS_MAX_ISA rules it out" if isa in _ON_CPU else "this CPU lacks it"
        raise ValueError(f"isa {isa!r} cannot run: {cause}; use one of {', '.join(usable)}")
    return isa


@functools.cache
def cache_bytes(level: int) -> int | None:
    """Return the size of a core's data cache at this level, if Linux knows it."""
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            found, kind, size = ((cache / f).read_text().strip() for f in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) * 1024
        except (OSError, ValueError):
            continue
    return None


@functools.cache
def model() -> str:
    """Return the CPU's name, with the numbers that tell generations of one name apart."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    facts = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    if "model name" not in facts or "cpu family" not in facts:
        return platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
