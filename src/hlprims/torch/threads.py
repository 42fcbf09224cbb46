"""Runs kernels on PyTorch's OpenMP threads, so that two pools never want the same cores."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

from hlprims.runtime import _native


@contextlib.contextmanager
def torch_threads() -> Iterator[None]:
    """Within this, a call uses no more threads than either library is set to."""
    if entries := _openmp():
        _native.lend_team(entries[0], entries[1], torch.get_num_threads())
    try:
        yield
    finally:
        _native.lend_team(0, 0, 0)


@functools.cache
def _openmp() -> list[int]:
    """Find the very OpenMP that PyTorch links. GNU's, LLVM's and Intel's all have these names."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        entries = library.GOMP_parallel, library.omp_get_thread_num
    except (AttributeError, OSError):
        return []
    return [ctypes.cast(entry, ctypes.c_void_p).value or 0 for entry in entries]
