"""Finds a bundle's code, checks it, and chooses which of its targets to run."""

import hashlib
from pathlib import Path

from hlprims.bundles import manifest as manifests
from hlprims.bundles.manifest import Manifest
from hlprims.problems.checks import one_of
from hlprims.runtime import cpu
from hlprims.runtime.files import in_memory
from hlprims.schedules.targets import TARGETS

_copies: dict[str, str] = {}


def checked_copy(folder: Path, manifest: Manifest) -> str:
    """Return a path to the very bytes that were checked, which no later build can harm."""
    try:
        content = (folder / manifest.library).read_bytes()
    except FileNotFoundError:
        raise manifests.damaged(folder, f"{manifest.library} is missing") from None
    digest = hashlib.sha256(content).hexdigest()
    if digest != manifest.library_sha256:
        raise manifests.damaged(folder, f"{manifest.library} is not the library that was built")
    if digest not in _copies:
        # The descriptor stays open, because the loader knows a library by its path.
        handle = in_memory(f"lib{manifest.name}.so")
        with open(handle, "wb", closefd=False) as file:
            file.write(content)
        _copies[digest] = f"/proc/self/fd/{handle}"
    return _copies[digest]


def choose_target(manifest: Manifest, isa: str | None) -> str:
    if isa is not None:
        target = TARGETS[cpu.choose_isa(isa)]
        while target.name not in manifest.targets and target.base:
            target = target.base
        return one_of(f"isa, in the bundle {manifest.name},", target.name, manifest.targets)
    if best := cpu.best_isa(tuple(manifest.targets)):
        return best
    if manifest.targets[0] not in cpu.ISAS:
        raise RuntimeError(
            f"the bundle {manifest.name} is for {manifest.targets[0]}, which hlprims lacks"
        )
    if (machine := cpu.machine_of(manifest.targets[0])) != cpu.MACHINE:
        raise RuntimeError(
            f"the bundle {manifest.name} was built for {machine}, and this machine is "
            f"{cpu.MACHINE}; load it there, or build it again for one of "
            f"{', '.join(cpu.usable_isas())}"
        )
    raise RuntimeError(
        f"the bundle {manifest.name} needs {manifest.targets[0]}, "
        f"but this CPU and HLPRIMS_MAX_ISA allow at most {cpu.usable_isas()[-1]}"
    )
