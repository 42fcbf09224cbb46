"""Calls a bundle from Python, with no Halide, compiler or cache."""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hlprims.bundles import libraries
from hlprims.bundles import manifest as manifests
from hlprims.bundles.libraries import choose_target
from hlprims.bundles.loaded_model import BundledModel
from hlprims.bundles.manifest import Manifest, StoredProblem
from hlprims.engine import arrays as np_arrays
from hlprims.engine import binding, memory, quantized
from hlprims.engine.arrays import Array, Constant
from hlprims.engine.plans import Plan
from hlprims.engine.program import Block, Operand, Program, Store
from hlprims.engine.requests import Precompiled, check_examples
from hlprims.problems import sizes
from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native

_RUN = -1


class _Library:
    def __init__(self, name: str, path: str) -> None:
        call, packed_bytes, share_pool = (f"{name}_{f}" for f in manifests.LOADER_FUNCTIONS)
        self.entry = _native.load(path, call)
        library = ctypes.CDLL(path)
        library[share_pool](ctypes.CDLL(_native.__file__).halide_do_par_for)
        self.packed_bytes = library[packed_bytes]
        self.packed_bytes.restype = ctypes.c_size_t


_libraries: dict[str, _Library] = {}


def load(folder: str | os.PathLike[str]) -> Any:
    """Load a bundle. A model has `run`. Kernels are attributes of the result, and items by name."""
    folder = Path(folder).absolute()
    manifest = manifests.read(folder)
    path = libraries.checked_copy(folder, manifest)
    target = choose_target(manifest, None)
    if manifest.weights:
        return BundledModel(folder, manifest, path, target)
    if manifest.library_sha256 not in _libraries:
        _libraries[manifest.library_sha256] = _Library(manifest.name, path)
    return Bundle(folder, manifest)


class Bundle:
    """The kernels of a loaded bundle. It has no other public attribute, so any name can be one."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.__folder, self.__manifest = folder, manifest
        kernels = (BundledKernel(folder, manifest, i) for i in range(len(manifest.kernels)))
        self.__kernels = {kernel.__name__: kernel for kernel in kernels}

    def __getattr__(self, name: str) -> "BundledKernel":
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __getitem__(self, name: str) -> "BundledKernel":
        try:
            return self.__kernels[one_of("the kernel", name, self.__kernels)]
        except ValueError as error:
            raise KeyError(str(error)) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.__kernels)

    def __len__(self) -> int:
        return len(self.__kernels)

    def __dir__(self) -> list[str]:
        return list(self.__kernels)

    def __repr__(self) -> str:
        title = f"bundle {self.__manifest.name} for {', '.join(self.__manifest.targets)}"
        return "\n  ".join([title, *map(repr, self.__kernels.values())])

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.__folder,)


class BundledKernel(Precompiled):
    """Call it with its arrays in order, and `out=` and `isa=` as for any primitive."""

    def __init__(self, folder: Path, manifest: Manifest, index: int) -> None:
        self._folder, self._manifest, self._index = folder, manifest, index
        self._stored = manifest.kernels[index]
        self._plans: dict[str, Plan] = {}
        self._inputs = quantized.arguments(self._stored.problem)
        self.__name__ = self._stored.name

    def __call__(self, *arrays: Any, out: Any = None, isa: str | None = None) -> Any:
        self._check_count(arrays)
        target = choose_target(self._manifest, isa)
        if target not in self._plans:
            self._plans[target] = BundledPlan(self, self._stored.problem, {}, target)
        return self._plans[target](*arrays, out=out)

    def __repr__(self) -> str:
        arguments = ", ".join(tensor.name for tensor in self._inputs)
        return f"{self.__name__}({arguments}): {self._stored.problem}"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Bundle(self._folder, self._manifest), self.__name__)

    def _plan(self, arrays: Sequence[Any], dynamic: Any, **options: Any) -> Plan:
        self._check_count(arrays)
        if extra := options.keys() - {"out", "isa"}:
            raise TypeError(f"{extra.pop()} was settled when {self.__name__} was built")
        problem = self._stored.problem
        asked = sizes.with_dynamic(problem, dynamic)  # refuses a size that the kernel has fixed
        if dynamic is True and all(label.endswith("mb") for label in asked.dynamic):
            raise ValueError(f"{self.__name__} was built for one size; build it with dynamic sizes")
        given = dict(zip((tensor.name for tensor in self._inputs), arrays, strict=True))
        named = {name: np_arrays.as_array(name, value) for name, value in given.items()}
        problem = sizes.fitted(problem, {name: array.shape for name, array in named.items()})
        check_examples(problem, named)
        constants = {name: named[name] for name in given if isinstance(given[name], Constant)}
        return BundledPlan(self, problem, constants, options.get("isa"))

    def _check_count(self, arrays: Sequence[Any]) -> None:
        if len(arrays) != len(self._inputs):
            names = ", ".join(tensor.name for tensor in self._inputs)
            raise TypeError(
                f"{self.__name__} takes {len(self._inputs)} arrays ({names}), not {len(arrays)}"
            )


class BundledPlan(Plan):
    """A plan whose one step is the bundle's entry point, which packs and runs as it is asked."""

    def __init__(
        self,
        kernel: BundledKernel,
        problem: StoredProblem,
        constants: Mapping[str, Array],
        isa: str | None,
    ) -> None:
        self._kernel, self._isa = kernel, isa
        self._library = _libraries[kernel._manifest.library_sha256]
        self._target = choose_target(kernel._manifest, isa)
        self._prepare(problem, constants)

    def __repr__(self) -> str:
        kernel = self._kernel
        return (
            f"{kernel._stored.problem}\n"
            f"  arguments: {', '.join(tensor.name for tensor in self._arguments)}\n"
            f"  any size:  {', '.join(self._problem.dynamic)}\n"
            f"  target:    {self._target}\n"
            f"  schedule:  {kernel._stored.schedules[self._target]}, "
            f"from {kernel.__name__} in the bundle {kernel._manifest.name}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        assert isinstance(self._problem, StoredProblem)
        return _replan, (self._kernel, self._problem.values, self._given, self._isa)

    def _pack(self, tensor: Tensor, array: Array) -> Array:
        request = self._request(self._problem, self._problem.inputs.index(tensor))
        count = self._library.packed_bytes(np.array(request, np.int32).ctypes)
        packed = Tensor("packed", (-(-count // 64), 64), dtype="uint8")
        result = memory.allocator(packed)()
        program = self._requesting(request, _Arguments((tensor,), (packed,)), [tensor], {}, {})
        if not (count and binding.linked(program)[0].run(memory.conformed(array, tensor), result)):
            raise ValueError(f"{tensor.name} with shape {tensor.shape} cannot be packed")
        return result

    def _program_of(self, problem: Problem, batches: Mapping[str, int]) -> Program:
        request = self._request(problem, _RUN, batches)
        # What is packed is only bytes, and in a narrower type they are fewer than were given.
        packed = {name: Tensor(name, x.shape, dtype="uint8") for name, x in self._packed.items()}
        ends = _Arguments(tuple(packed.get(t.name, t) for t in problem.inputs), problem.outputs)
        return self._requesting(request, ends, self._passed(problem), self._blocks(), batches)

    def _request(self, problem: Problem, action: int, batches: Mapping[str, int] = {}) -> list[int]:
        assert isinstance(problem, StoredProblem)
        mask = sum(1 << i for i, t in enumerate(problem.inputs) if t.name in self._constants)
        target = manifests.format1_targets(self._kernel._manifest.targets).index(self._target)
        halves = np.array([mask], np.int64).view(np.int32).tolist()
        return [
            self._kernel._index,
            target,
            action,
            *halves,
            *{**problem.values, **batches}.values(),
        ]

    def _requesting(
        self,
        request: Sequence[int],
        ends: "_Arguments",
        inputs: Sequence[Tensor],
        held: Mapping[str, Block],
        batches: Mapping[str, int],
    ) -> Program:
        first = Tensor("request", (len(request),), dtype="int32")
        arguments, block = _Arguments((first, *ends.inputs), ends.outputs), Block(first.span)
        loaded, held = {"": self._library.entry}, {"request": block, **held}
        program = binding.program_of(arguments, loaded, inputs, ends.outputs, held, batches)
        calls = [replace(call, takes_threads=False) for call in program.calls()]
        return replace(program, steps=[Store(Operand(block, 0, first), request), *calls])


@dataclass(frozen=True)
class _Arguments:
    """The signature of the entry point, which does its own packing."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    packings: Mapping[str, binding.Signature] = field(default_factory=dict)


def _replan(kernel: BundledKernel, sizes: Mapping[str, int], constants: Any, isa: Any) -> Plan:
    problem = kernel._stored.problem.resized(sizes)
    check_examples(problem, constants)  # the bundle may have been built again since
    return BundledPlan(kernel, problem, constants, isa)
