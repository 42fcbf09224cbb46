"""Runs kernels on PyTorch's OpenMP threads, so that two pools never want the same cores."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

import torch

from hlprims.runtime import _native

_PROCESS = os.getpid()


@contextlib.contextmanager
def torch_threads() -> Iterator[None]:
    """Within this, a call uses no more threads than either library is set to."""
    if entries := _openmp():
        _native.lend_team(entries[0], entries[1], torch.get_num_threads())
    try:
        yield
    finally:
        _native.lend_team(0, 0, 0)


@contextlib.contextmanager
def serial_after_fork() -> Iterator[None]:
    """Within this, PyTorch uses one thread in the child of a fork, where its team would hang."""
    with contextlib.ExitStack() as stack:
        if os.getpid() != _PROCESS:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


@functools.cache
def _openmp() -> list[int]:
    """Find the very OpenMP that PyTorch links. GNU's, LLVM's and Intel's all have these names."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        entries = library.GOMP_parallel, library.omp_get_thread_num
    except (AttributeError, OSError):
        return []
    return [ctypes.cast(entry, ctypes.c_void_p).value or 0 for entry in entries]
