"""A model's weights file, in format 1: a head of 64 bytes, and then each distinct block once.

The head is the magic, and then as little-endian 64-bit numbers the format, the bytes that follow,
Fletcher's two sums of those, and three zeros. The library knows the head and the size of each
block, so it trusts nothing in the file.
"""

import hashlib
import struct

import numpy as np

from hlprims.engine.memory import CACHE_LINE
from hlprims.engine.program import Block

MAGIC = b"HLPRIMSW"
FORMAT = 1


class Weights:
    def __init__(self) -> None:
        self.blocks: list[bytes] = []
        self._places: dict[bytes, int] = {}

    def add(self, block: Block) -> int:
        """Return the block's place in the file."""
        raw = block.raw().data
        place = self._places.setdefault(hashlib.sha256(raw).digest(), len(self.blocks))
        if place == len(self.blocks):
            self.blocks.append(bytes(raw) + bytes(-len(raw) % CACHE_LINE))
        return place

    def head(self) -> tuple[int, int, int, int]:
        """Return the numbers after the magic."""
        first = second = 0
        for block in self.blocks:
            running = np.frombuffer(block, "<u4").cumsum(dtype=np.uint64)
            second += int(running.sum()) + first * len(running)
            first += int(running[-1:].sum())
        return FORMAT, sum(map(len, self.blocks)), first % 2**64, second % 2**64

    def content(self) -> bytes:
        return b"".join([struct.pack("<8s4Q24x", MAGIC, *self.head()), *self.blocks])
