"""Files and folders that do not last."""

import contextlib
import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hlprims.runtime import locks

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1


def in_memory(name: str) -> int:
    """Return the descriptor of a new file. Conda's Python is built without `os.memfd_create`."""
    handle: int = _LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if handle < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return handle


@contextlib.contextmanager
def scratch_folder(prefix: str = "hlprims-", within: Path | None = None) -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not deleted by the exit of a forked child."""
    with locks.no_fork:  # tempfile sets itself up under a lock
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=within))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
