"""Memory between unreadable pages, for kernels and for whole models."""

import ctypes
import mmap

import numpy as np

from hlprims.engine.assembler import NO_SLOT, Code
from hlprims.problems import dims
from hlprims.problems.tensor import round_up

CANARY = 0xA5
PAGE = mmap.PAGESIZE
FREE_ROOM = 4 << 20
"""For a block whose size is an expression."""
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
    address, memory = Code._address, {}

    def fenced(code, operand):
        found, (block, offset, _) = address(code, operand), operand
        if not block.is_in_arena or dims.stage(block.nbytes):
            return found
        if block not in memory:
            memory[block] = fenced_pages(
                block.nbytes if dims.are_fixed([block.nbytes]) else FREE_ROOM
            )
            memory[block][:] = 0xFF
        # Only a packed array has to start on a cache line, and those are whole lines.
        end = memory[block].ctypes.data + memory[block].size
        return NO_SLOT, code.term(end - block.nbytes + offset)

    monkeypatch.setattr(Code, "_address", fenced)
