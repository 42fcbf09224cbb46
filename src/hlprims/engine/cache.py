"""The kernel cache on disk. Deleting any of it, at any time, costs only a compile.

An entry is one file: a shared library, a line that describes it, and a digest of both. The loader
ignores what follows the library, and one rename publishes the whole entry.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from hlprims.runtime import _native
from hlprims.runtime.files import in_memory, scratch_folder

MAX_BYTES = 512 << 20
ENTRY_POINT = "kernel"

_OURS = re.compile(r"[0-9a-f]{32}\.(so|\w+\.part)")
_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    description: str


def root(usual: Callable[[str], str]) -> Path:
    """Return the folder that the user has named, or else the usual one of platformdirs."""
    if given := os.environ.get("HLPRIMS_CACHE_DIR"):
        return Path(given).expanduser().absolute()
    try:
        return Path(usual("hlprims")).expanduser()
    except RuntimeError:  # A container's user often has no home.
        return Path(tempfile.gettempdir(), f"hlprims-{os.geteuid()}")


def folder() -> Path:
    return root(platformdirs.user_cache_dir) / "kernels"


def holds(key: str) -> bool:
    try:
        return _describe(_private_folder() / f"{key}.so") is not None
    except OSError:
        return False


def load(key: str) -> _native.Kernel | None:
    """Return the kernel, or None if its entry is missing or damaged."""
    if not holds(key):
        return None
    path = folder() / f"{key}.so"
    with contextlib.suppress(OSError):
        path.touch()  # eviction goes by last use
    try:
        return _open(path)
    except OSError:
        return None


def store(key: str, library: bytes, description: str) -> _native.Kernel:
    """Keep a library and load it. If the cache is unusable, warn and load it all the same."""
    content = library + b"\n" + description.encode()
    try:
        path = _private_folder() / f"{key}.so"
        _write_atomically(path, content + hashlib.sha256(content).digest())
        kernel = _open(path)
    except OSError as error:
        warnings.warn(
            f"kernels are not being cached in {folder()} ({error.strerror or error}); "
            "set HLPRIMS_CACHE_DIR to a folder of your own",
            stacklevel=1,
        )
        return open_in_memory(key, library)
    _evict()
    return kernel


def entries() -> list[Entry]:
    """Return the entries, the most recently used first."""
    return [
        Entry(path, status.st_size, _describe(path) or "(damaged)")
        for path, status in _files()
        if path.suffix == ".so"
    ]


def clear() -> int:
    """Delete the entries, and nothing else in the folder. Return how many there were."""
    paths = [path for path, _ in _files()]
    for path in paths:
        path.unlink(missing_ok=True)
    return sum(path.suffix == ".so" for path in paths)


def _open(path: Path) -> _native.Kernel:
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        return open_in_memory(path.stem, path.read_bytes())
    return _native.load(path, f"{ENTRY_POINT}_argv")


def open_in_memory(key: str, library: bytes) -> _native.Kernel:
    with open(in_memory(key), "wb") as file, scratch_folder() as spare:
        file.write(library)
        file.flush()
        # The loader knows a library by its path, and a descriptor's number is soon used again.
        link = spare / f"{key}.so"
        link.symlink_to(f"/proc/self/fd/{file.fileno()}")
        return _native.load(link, f"{ENTRY_POINT}_argv")


def _private_folder() -> Path:
    """Return the folder, which holds code that we run, so nobody else may write to it."""
    path = folder()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.geteuid() or path.parent.stat().st_uid not in (0, os.geteuid()):
        raise PermissionError("it belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        path.chmod(0o700)
        clear()
    return path


def _describe(path: Path) -> str | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    content, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != digest:
        return None
    return content.rpartition(b"\n")[2].decode()


def _write_atomically(path: Path, data: bytes) -> None:
    handle, part = tempfile.mkstemp(prefix=f"{path.stem}.", suffix=".part", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(data)
        os.replace(part, path)
    finally:
        Path(part).unlink(missing_ok=True)


def _files() -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            if _OURS.fullmatch(path.name):
                found.append((path, path.stat()))
    return sorted(found, key=lambda item: -item[1].st_mtime)


def _evict() -> None:
    total = 0
    for path, status in _files():
        total += status.st_size
        abandoned = path.suffix == ".part" and time.time() - status.st_mtime > _ABANDONED_SECONDS
        if total > MAX_BYTES or abandoned:
            with contextlib.suppress(OSError):
                path.unlink()
