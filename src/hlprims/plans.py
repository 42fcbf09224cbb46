"""A plan: a problem with its kernels loaded and its constants packed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hlprims import arrays as np_arrays
from hlprims import binding, kernels
from hlprims.arrays import Array
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.registry import PRIMITIVES
from hlprims.registry.job import Job
from hlprims.runtime import _native, cpu
from hlprims.runtime.recent import Recent
from hlprims.schedules.knobs.base import Knobs


@dataclass(frozen=True)
class Recipe:
    """What a user asked for. It holds nothing of this machine, so a plan pickles as one."""

    primitive: str
    problem: Problem
    algorithm: str = "auto"
    isa: str | None = None
    schedule: Knobs | str | None = None

    def job(self, constants: Sequence[str] = ()) -> Job:
        target = kernels.host_target(cpu.choose_isa(self.isa))
        primitive = PRIMITIVES[self.primitive]
        return primitive.job(self.problem, target, self.algorithm, self.schedule, constants)


@dataclass(frozen=True)
class _Bound:
    """The plan at one size of each dynamic axis."""

    problem: Problem
    inputs: tuple[Tensor, ...]
    call: _native.Call
    allocators: tuple[Callable[[], Array], ...]


class Plan:
    """A primitive that is ready to run. Make one with `hp.plan`.

    Call it with the arrays that were not constants, in order, and with `out=` to allocate nothing.
    It may be called from many threads at once, and can be pickled.
    """

    def __init__(
        self, recipe: Recipe, constants: Mapping[str, Array], job: Job | None = None
    ) -> None:
        self._recipe, self._constants = recipe, dict(constants)
        self._job = job = job or recipe.job(tuple(constants))
        self._kernels = {name: kernels.load(j) for name, j in {"": job, **job.packings}.items()}
        self._packed = {
            tensor.name: self._pack(tensor, constants[tensor.name])
            for tensor in recipe.problem.inputs
            if tensor.name in constants
        }
        self._reads_out = any(tensor.name == PREVIOUS_OUT for tensor in recipe.problem.inputs)
        self._checks_values = recipe.problem.checks_values
        self._sizes: Recent[_Bound] = Recent(64)
        self._last = self._bind(recipe.problem)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        # The C runtime takes the arrays if they are just like those of the last call.
        bound = self._last
        if not self._checks_values and (out is not None or not self._reads_out):
            if len(bound.allocators) == 1:
                result = bound.allocators[0]() if out is None else out
                if bound.call.run(*arrays, result):
                    return result
            elif out is None or (type(out) is tuple and len(out) == len(bound.allocators)):
                results = out or tuple(allocate() for allocate in bound.allocators)
                if bound.call.run(*arrays, *results):
                    return results
        return self._check_and_run(arrays, out)

    def __repr__(self) -> str:
        recipe, job = self._recipe, self._job
        origins = {None: "the default rule", "source": "the source kernel"}
        origin = (
            "given" if isinstance(recipe.schedule, Knobs) else f"from {origins[recipe.schedule]}"
        )
        return (
            f"{recipe.primitive} {recipe.problem}\n"
            f"  arguments: {', '.join(tensor.name for tensor in self._last.inputs)}\n"
            f"  algorithm: {job.algorithm.name}\n"
            f"  target:    {job.target.name}\n"
            f"  schedule:  {job.knobs}, {origin}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._recipe, self._constants)

    def _pack(self, tensor: Tensor, array: Array) -> Array:
        if tensor.name not in self._job.packings:
            return np_arrays.copied(array, tensor)
        job = self._job.packings[tensor.name]
        (packed,) = job.problem.outputs
        result = np_arrays.allocator(packed)()
        call = binding.bind(job, {"": self._kernels[tensor.name]}, [tensor], [packed], {})
        _must_run(call, np_arrays.conformed(array, tensor), result)
        return result

    def _bind(self, problem: Problem) -> _Bound:
        inputs = tuple(t for t in problem.inputs if t.name not in (*self._packed, PREVIOUS_OUT))
        job = replace(self._job, problem=problem.canonical())
        call = binding.DECLINES_ALL
        if not problem.empty:
            call = binding.bind(job, self._kernels, inputs, problem.outputs, self._packed)
        return _Bound(problem, inputs, call, tuple(map(np_arrays.allocator, problem.outputs)))

    def _bound_for(self, arrays: Sequence[Array]) -> _Bound:
        shapes = tuple(array.shape for array in arrays)
        if bound := self._sizes.get(shapes):
            return bound
        problem = self._recipe.problem
        sizes: dict[str, int] = {}
        for tensor, shape in reversed(list(zip(self._last.inputs, shapes, strict=True))):
            if len(shape) == len(tensor.shape):
                sizes |= dict(zip(tensor.labels, shape, strict=False))
        bound = self._bind(problem.resized({k: sizes[k] for k in problem.dynamic if k in sizes}))
        for tensor, shape in zip(bound.inputs, shapes, strict=True):
            _check_shape(tensor.name, shape, tensor)
        for tensor in bound.problem.inputs:
            if tensor.name in self._constants:
                _check_shape(tensor.name, self._constants[tensor.name].shape, tensor)
        return self._sizes.put(shapes, bound)

    def _check_and_run(self, given: Sequence[Any], out: Any) -> Any:
        """Convert whatever the kernels cannot take as it is, or say why it is wrong."""
        names = [tensor.name for tensor in self._last.inputs]
        if len(given) != len(names):
            raise TypeError(
                f"the plan takes {len(names)} arrays ({', '.join(names)}), not {len(given)}"
            )
        arrays = list(map(np_arrays.as_array, names, given))
        self._last = bound = self._bound_for(arrays)
        problem = bound.problem
        for tensor, array in zip(bound.inputs, arrays, strict=True):
            if not tensor.casts:
                np_arrays.dtype_of(tensor.name, array, [tensor.dtype])
        if out is None and self._reads_out:
            raise ValueError("the sum post-op adds what out holds, so it needs out=")
        targets = [] if out is None else _checked_outputs(out, bound, arrays)

        inputs = list(map(np_arrays.conformed, arrays, bound.inputs))
        problem.check_values(self._constants | dict(zip(names, inputs, strict=True)))
        results = [
            np_arrays.conformed_apart(target, tensor, inputs)
            for target, tensor in zip(targets, problem.outputs, strict=False)
        ]
        results = results or [allocate() for allocate in bound.allocators]
        if problem.empty:
            for result in results:
                np_arrays.storage_of(result).fill(0)
        else:
            _must_run(bound.call, *inputs, *results)
        for target, result in zip(targets, results, strict=False):
            if result is not target:
                np_arrays.assign(target, result)
        if out is not None:
            return tuple(out) if len(results) > 1 else out
        return tuple(results) if len(results) > 1 else results[0]


def _checked_outputs(out: Any, bound: _Bound, arrays: Sequence[Array]) -> list[Array]:
    outputs = bound.problem.outputs
    if len(outputs) > 1 and not (isinstance(out, tuple | list) and len(out) == len(outputs)):
        raise TypeError(f"out must be a tuple ({', '.join(tensor.name for tensor in outputs)})")
    others = list(zip(bound.inputs, arrays, strict=True))
    targets = []
    for i, (tensor, value) in enumerate(
        zip(outputs, out if len(outputs) > 1 else [out], strict=True)
    ):
        name = f"out[{i}]" if len(outputs) > 1 else "out"
        target = np_arrays.as_writable(name, value)
        np_arrays.dtype_of(name, target, [tensor.dtype])
        if target.shape != tensor.shape:
            raise ValueError(f"{name} has shape {target.shape}, but the result has {tensor.shape}")
        for other, array in others:
            itself = other.in_place and np_arrays.same_cells(array, target)
            if not itself and np_arrays.overlap(array, target):
                raise ValueError(f"{name} overlaps {other.name}; give it memory of its own")
        others.append((replace(tensor, name=name), target))
        targets.append(target)
    return targets


def _check_shape(name: str, shape: tuple[int, ...], tensor: Tensor) -> None:
    if shape != tensor.shape:
        raise ValueError(f"{name} has shape {shape}, but the plan needs {tensor.shape}")


def _must_run(call: _native.Call, *arrays: Array) -> None:
    if not call.run(*arrays):
        raise RuntimeError("the runtime declined arrays that had been checked")
