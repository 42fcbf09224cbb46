"""What this CPU can run, and how large its caches are."""

import functools
import os
import platform
from collections.abc import Collection
from pathlib import Path

from hlprims.problems.checks import one_of
from hlprims.runtime import _native

MACHINE = platform.machine()

_CPUID = (
    {
        "sse3": 0,
        "ssse3": 9,
        "fma": 12,
        "sse4_1": 19,
        "sse4_2": 20,
        "movbe": 22,
        "popcnt": 23,
        "avx": 28,
        "f16c": 29,
    },
    {
        "bmi1": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512ifma": 21,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    {
        "avx512vbmi": 1,
        "avx512_vbmi2": 6,
        "gfni": 8,
        "avx512_vnni": 11,
        "avx512_bitalg": 12,
        "avx512_vpopcntdq": 14,
    },
    {"avx_vnni": 4, "avx512_bf16": 5},
    {"lzcnt": 5},
    {"amd": 0},
)
_HWCAP = ({"asimd": 1, "asimddp": 20},)
_BITS = {"x86_64": _CPUID, "aarch64": _HWCAP}
"""Where each feature of an architecture is, in the words that `hlp_cpu_features` returns."""
MACHINES = tuple(_BITS)

FEATURES = frozenset({MACHINE}) | {
    name
    for word, bits in zip(_native.cpu_features(), _BITS.get(MACHINE, ()), strict=False)
    for name, bit in bits.items()
    if word >> bit & 1
}
"""Those of this CPU. Its architecture counts as one."""

ISAS: dict[str, frozenset[str]] = {}
"""The features that each target needs, the best last. Each is added by `add_isa`."""

_WINS: dict[str, tuple[frozenset[str], frozenset[str]]] = {}
"""For each target, the further features without which it loses to its bases, and those bases."""


def add_isa(
    name: str,
    machine: str,
    features: frozenset[str],
    wins_on: Collection[str] = (),
    bases: Collection[str] = (),
) -> None:
    if name in ISAS:
        raise ValueError(f"two targets are named {name!r}")
    for feature in (*features, *wins_on):
        one_of(f"a CPU feature of {name}", feature, [k for bits in _BITS[machine] for k in bits])
    ISAS[name], _WINS[name] = features | {machine}, (frozenset(wins_on), frozenset(bases))


def machine_of(isa: str) -> str:
    return next(machine for machine in MACHINES if machine in ISAS[isa])


def isas_of(machine: str) -> tuple[str, ...]:
    return tuple(isa for isa, needed in ISAS.items() if machine in needed)


def wanted_features(isa: str, among: Collection[str]) -> frozenset[str]:
    """Return what a CPU needs for the target to be taken from among these without being named."""
    wins_on, bases = _WINS[isa]
    return ISAS[isa] if bases.isdisjoint(among) else ISAS[isa] | wins_on


def feature_words(features: Collection[str]) -> list[int]:
    (words,) = (words for machine, words in _BITS.items() if machine in features)
    return [sum(1 << bit for name, bit in bits.items() if name in features) for bits in words]


def usable_isas() -> tuple[str, ...]:
    """Return the instruction sets that this CPU and HLPRIMS_MAX_ISA allow, the newest last."""
    return _within(FEATURES, os.environ.get("HLPRIMS_MAX_ISA", ""))


@functools.lru_cache(maxsize=16)
def _within(features: frozenset[str], cap: str) -> tuple[str, ...]:
    if cap := cap.strip().lower():
        features &= ISAS[one_of("HLPRIMS_MAX_ISA", cap, isas_of(MACHINE))]
    return tuple(isa for isa, needed in ISAS.items() if needed <= features)


def best_isa(among: tuple[str, ...]) -> str | None:
    """Return the fastest of these that can run here, or the one that HLPRIMS_MAX_ISA names."""
    return _best(among, FEATURES, os.environ.get("HLPRIMS_MAX_ISA", ""))


@functools.lru_cache(maxsize=16)
def _best(among: tuple[str, ...], features: frozenset[str], cap: str) -> str | None:
    for isa in reversed(_within(features, cap)):
        if isa in among and (isa == cap.strip().lower() or wanted_features(isa, among) <= features):
            return isa
    return None


def choose_isa(isa: str | None) -> str:
    """Return the best instruction set, or the one asked for if it can run here."""
    if isa is None:
        if best := best_isa(tuple(ISAS)):
            return best
        raise RuntimeError(f"hlprims has no target for this {MACHINE} CPU")
    if isa not in (usable := usable_isas()):
        one_of("isa", isa, ISAS)
        cause = "HLPRIMS_MAX_ISA rules it out" if ISAS[isa] <= FEATURES else "this CPU lacks it"
        if machine_of(isa) != MACHINE:
            cause = f"it is for {machine_of(isa)}, and this machine is {MACHINE}"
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
        return model_in(Path("/proc/cpuinfo").read_text())
    except OSError:
        return MACHINE


def model_in(cpuinfo: str) -> str:
    """An Arm CPU has no name, and its cores may be of several kinds."""
    parts = set()
    for core in cpuinfo.split("\n\n"):
        lines = (line.partition(":") for line in core.splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
        if facts.keys() >= {"model name", "cpu family", "model"}:
            return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
        if facts.keys() >= {"CPU implementer", "CPU part"}:
            parts.add(f"implementer {facts['CPU implementer']}, part {facts['CPU part']}")
    return f"Arm ({'; '.join(sorted(parts))})" if parts else MACHINE
