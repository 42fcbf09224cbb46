"""Runs a model's bundle from Python, with none of Halide, onnx and PyTorch."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.bundles import manifest as manifests
from hlprims.bundles.manifest import Manifest
from hlprims.graph.named import checked_inputs, describe
from hlprims.runtime import _native

_ERRORS, _BAD_WEIGHTS = {1: ValueError, 3: MemoryError}, 5


class BundledModel:
    """A model that `hp.load` has loaded. It may be called from many threads at once."""

    def __init__(self, folder: Path, manifest: Manifest, library: str, target: str) -> None:
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self._folder, self._title = folder, f"bundle {manifest.name}, running on {target}"
        code, names = (
            ctypes.CDLL(library),
            (*manifests.MODEL_LOADER_FUNCTIONS, "clone", "destroy", "error"),
        )
        create, run, share_pool, self._clone, self._destroy, self._error = (
            code[f"{manifest.name}_{name}"] for name in names
        )
        self._error.restype = ctypes.c_char_p
        # The older function ignores the poll, which C's calling conventions allow.
        run = getattr(code, f"{manifest.name}_{manifests.POLLING_RUN}", run)
        self._run = ctypes.cast(run, ctypes.c_void_p).value or 0
        self._is_fixed = all(each.is_fixed() for each in (*self.inputs, *self.outputs))
        if not self._is_fixed:
            self._set_shapes, self._shape = (
                code[f"{manifest.name}_{name}"] for name in manifests.RANGE_LOADER_FUNCTIONS
            )
            self._shape.restype = ctypes.POINTER(ctypes.c_int64)
        share_pool(ctypes.CDLL(_native.__file__).halide_do_par_for)
        self._first = self._instance(
            create, target.encode(), os.fsencode(folder / manifest.weights)
        )
        self._idle = [self._first]

    def run(self, inputs: Mapping[str, Any]) -> list[NDArray[Any]]:
        """Return the outputs in the graph's order, for arrays by the names of the inputs."""
        given = [
            np.require(array, requirements=["C", "A"])
            for array in checked_inputs(self.inputs, inputs)
        ]
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = self._instance(self._clone, self._first)
        try:
            if not self._is_fixed:
                shapes = [np.array(array.shape, np.int64) for array in given]
                self._check(self._set_shapes(instance, _addresses(shapes)))
            # For an output with no bound, the bundle writes an address.
            limits = list(self._results(instance))
            rooms = [np.empty(1, np.uintp) if -1 in n else np.empty(n, t) for n, t in limits]
            arrays = _addresses(given + rooms)
            self._check(_native.run_bundle(self._run, instance.value or 0, arrays.data))
            parts = zip(rooms, limits, self._results(instance), strict=True)
            return [_written(room, -1 in most, *result) for room, (most, _), result in parts]
        finally:
            self._idle.append(instance)

    def __repr__(self) -> str:
        return f"{self._title}\n{describe(self.inputs, self.outputs)}"

    def _results(self, instance: ctypes.c_void_p) -> Iterator[tuple[tuple[int, ...], str]]:
        for index, (_, shape, dtype) in enumerate(self.outputs):
            sizes = shape or ()
            yield sizes if self._is_fixed else (*self._shape(instance, index)[: len(sizes)],), dtype

    def _instance(self, make: Callable[..., int], *arguments: Any) -> ctypes.c_void_p:
        instance = ctypes.c_void_p()
        self._check(make(*arguments, ctypes.byref(instance)))
        # At exit a daemon thread may still be running it.
        weakref.finalize(self, self._destroy, instance).atexit = False
        return instance

    def _check(self, code: int) -> None:
        if code:
            message = self._error().decode(errors="replace").partition(": ")[2]
            if code == _BAD_WEIGHTS:
                raise manifests.damaged(self._folder, message)
            raise _ERRORS.get(code, RuntimeError)(message)


def _written(room: NDArray[Any], is_lent: bool, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Where data decide a size, only the start of the array has been written."""
    if is_lent:
        result = np.empty(shape, dtype)
        ctypes.memmove(result.ctypes.data, room.item(), result.nbytes)
        return result
    return room if room.shape == shape else np.ndarray(shape, dtype, room).copy()


def _addresses(arrays: Sequence[NDArray[Any]]) -> Any:
    return np.array([_native.address(array) for array in arrays], np.uintp).ctypes
