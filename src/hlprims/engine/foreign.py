"""NumPy views of memory that other libraries own."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.runtime import _native

_HOST_DEVICES = (1, 3, 11, 13)
"""DLPack's numbers for the CPU's memory: its own, and the pinned and managed kinds of GPUs."""
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}


def from_dlpack(value: Any) -> NDArray[Any]:
    if hasattr(value, "resolve_neg"):
        value = value.resolve_neg()  # PyTorch exports a lazily negated tensor without its sign.
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:  # This is how the protocol says that an exporter predates version 1.
        capsule = value.__dlpack__()
    device, address, (code, bits, lanes), shape, strides, is_read_only = _native.describe_dlpack(
        capsule
    )
    if device not in _HOST_DEVICES:
        raise BufferError(f"it is on another device, of DLPack's type {device}")
    if lanes != 1 or (code not in _KINDS and code != 6):
        raise BufferError(f"its elements are of DLPack's type {code}, which NumPy lacks")
    dtype = np.dtype(f"{_KINDS[code]}{bits}" if code in _KINDS else bool)
    return view(capsule, address, dtype, shape, strides, is_read_only)


def view(
    owner: object,
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int],
    is_read_only: bool = False,
) -> NDArray[Any]:
    """Return an array that keeps `owner` alive. Strides count elements; with none they are C's."""
    if 0 in shape:
        return np.empty(shape, dtype)
    if not address:
        raise BufferError("it has no memory; its storage may have been freed")
    interface = {
        "version": 3,
        "data": (address, is_read_only),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple([stride * dtype.itemsize for stride in strides]) or None,
    }
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface)).view(dtype)
