"""Files that live in memory. Conda's Python is built without `os.memfd_create`."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1


def in_memory(name: str) -> int:
    """Return the descriptor of a new one."""
    handle: int = _LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if handle < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return handle
