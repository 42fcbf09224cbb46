"""Noticing that a weight has changed since it was packed.

A tensor's version counter misses writes through `.data`, by fused optimisers and to running
statistics. So only the bytes can tell.
"""

import ctypes
from collections.abc import Iterable

from torch import Tensor

from hlprims.torch.tensors import span

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t]


class Copies:
    """The bytes that some tensors held."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._pairs = [(t, ctypes.string_at(t.data_ptr(), span(t) * t.itemsize)) for t in tensors]

    def are_current(self) -> bool:
        return not any(_memcmp(t.data_ptr(), held, len(held)) for t, held in self._pairs)

    def restore(self) -> None:
        for tensor, held in self._pairs:
            ctypes.memmove(tensor.data_ptr(), held, len(held))
