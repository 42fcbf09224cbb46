"""Memory between unreadable pages, for kernels and for whole models."""

import ctypes
import mmap

import numpy as np

from hlprims.graph import executable
from hlprims.problems.tensor import round_up

CANARY = 0xA5
PAGE = mmap.PAGESIZE
mprotect = ctypes.CDLL(None).mprotect


def fenced_pages(nbytes):
    """Return whole pages for so many bytes, with an unreadable one on either side."""
    pages = np.frombuffer(mmap.mmap(-1, round_up(nbytes, PAGE) + 2 * PAGE), np.uint8)
    pages[:] = CANARY
    for fence in (pages, pages[-PAGE:]):
        assert mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(PAGE), 0) == 0
    return pages[PAGE:-PAGE]


def fence_blocks(monkeypatch):
    """Give each block of a model's arena memory of its own, which ends at an unreadable page."""
    bound = executable._bound

    def fenced(steps, expected, constants):
        own = {}
        for block in {o.block for step in steps for o in step.operands} - constants.keys():
            if block.is_in_arena:
                # Only a packed array has to start on a cache line, and those are whole lines.
                own[block] = fenced_pages(block.nbytes)[-block.nbytes :]
                own[block][:] = 0xFF
        return bound(steps, expected, constants | own)

    monkeypatch.setattr(executable, "_bound", fenced)
