"""Memory between unreadable pages, for kernels and for whole models."""

import ctypes
import mmap

import numpy as np

import hlprims as hp
from hlprims.engine.assembler import NO_SLOT, Code
from hlprims.problems import dims
from hlprims.problems.tensor import CHANNEL_BLOCKS, round_up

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


class Fenced:
    """An array between two unreadable pages, `gap` elements after the first or before the last."""

    def __init__(self, tensor, gap, at_end):
        gap *= tensor.numpy_dtype.itemsize
        pages = fenced_pages(tensor.nbytes + gap)
        start = len(pages) - gap - tensor.nbytes if at_end else gap
        self.margins = pages[:start], pages[start + tensor.nbytes :]
        shape, strides = tensor.geometry
        data = np.ndarray(shape, tensor.numpy_dtype, pages, start, strides)
        self.array = hp.Blocked(data, tensor.shape[1]) if tensor.layout in CHANNEL_BLOCKS else data

    def untouched(self):
        return all((margin == CANARY).all() for margin in self.margins)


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
