"""A plan: a problem with its kernels loaded and its constants packed."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hlprims.engine import arrays as np_arrays
from hlprims.engine import binding, kernels, memory, quantized
from hlprims.engine.arrays import Array
from hlprims.engine.recipe import Recipe
from hlprims.generators.job import Job
from hlprims.problems import sizes
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native


@dataclass(frozen=True)
class _Bound:
    """The plan at one size of each dynamic axis."""

    problem: Problem
    inputs: tuple[Tensor, ...]
    call: _native.Program
    allocators: tuple[Callable[[], Array], ...]


class Plan:
    """A primitive that is ready to run. Make one with `hp.plan`.

    Call it with the arrays that were not constants, in order, and with `out=` to allocate nothing.
    It may be called from many threads at once, and can be pickled.
    """

    def __init__(
        self, recipe: Recipe, constants: Mapping[str, Array], job: Job | None = None
    ) -> None:
        self._recipe = recipe
        self._job = job = job or recipe.job(tuple(constants))
        self._kernels = {name: kernels.load(j) for name, j in {"": job, **job.packings}.items()}
        self._prepare(recipe.problem, constants)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        return (self._run_quantized if self._is_quantized else self._run)(arrays, out)

    def _run(self, arrays: Sequence[Any], out: Any) -> Any:
        # The C runtime takes the arrays if they are just like those of the last call.
        bound = self._last
        if not self._checks_values and (out is not None or not self._looks_at_out):
            if len(bound.allocators) == 1:
                result = bound.allocators[0]() if out is None else out
                if bound.call.run(*arrays, result):
                    return result
            elif out is None or (type(out) is tuple and len(out) == len(bound.allocators)):
                results = out or tuple(allocate() for allocate in bound.allocators)
                if bound.call.run(*arrays, *results):
                    return results
        return self._check_and_run(arrays, out)

    def _run_quantized(self, given: Sequence[Any], out: Any) -> Any:
        _check_count(self._arguments, given)
        parts = self._constants | quantized.taken_apart(self._arguments, given)
        outputs, results = self._problem.outputs, self._results
        outs = [None] * len(results) if out is None else _listed(out, results)
        memory = None
        if out is not None:
            memory = tuple(map(quantized.storage_for, results, [parts] * len(outs), outs))
            memory += tuple(allocate() for allocate in self._last.allocators[len(outs) :])
        arrays = [parts[tensor.name] for tensor in self._last.inputs]
        if len(outputs) == 1:
            parts[outputs[0].name] = self._run(arrays, memory and memory[0])
        else:
            parts |= zip((t.name for t in outputs), self._run(arrays, memory), strict=True)
        whole = tuple(map(quantized.assembled, results, [parts] * len(outs), outs))
        return whole if len(whole) > 1 else whole[0]

    def __repr__(self) -> str:
        recipe, job = self._recipe, self._job
        return (
            f"{recipe.primitive} {recipe.problem}\n"
            f"  arguments: {', '.join(tensor.name for tensor in self._arguments)}\n"
            f"  any size:  {', '.join(sizes.free_labels(recipe.problem))}\n"
            f"  algorithm: {job.algorithm}\n"
            f"  target:    {job.target.name}\n"
            f"  schedule:  {job.schedule}, {job.origin}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._recipe, self._given)

    def _at(self, recipe: Recipe) -> "Plan":
        """Return a plan without constants on the same kernels, for other run-time sizes."""
        plan = Plan.__new__(Plan)
        plan._recipe, plan._job, plan._kernels = recipe, self._job, self._kernels
        plan._prepare(recipe.problem, {})
        return plan

    def _prepare(self, problem: Problem, constants: Mapping[str, Array]) -> None:
        self._problem, self._given, tensors = problem, dict(constants), problem.inputs
        self._arguments = [t for t in quantized.arguments(problem) if t.name not in constants]
        found = {part.name for tensor in problem.outputs for part in tensor.parameters}
        self._results = [tensor for tensor in problem.outputs if tensor.name not in found]
        self._is_quantized = any(tensor.quantization for tensor in tensors + problem.outputs)
        fixed = [tensor for tensor in tensors if tensor.name in constants]
        self._constants = constants = quantized.taken_apart(
            fixed, [constants[t.name] for t in fixed]
        )
        self._packed = {
            tensor.name: self._pack(tensor, constants[tensor.name])
            for tensor in problem.inputs
            if tensor.name in constants
        }
        self._reads_out = any(tensor.name == PREVIOUS_OUT for tensor in problem.inputs)
        self._checks_values = problem.checks_values
        # The input of a strided window may have several sizes for one size of gradient.
        self._sized_by_out = sizes.hidden_sizes(problem, [t.name for t in problem.inputs])
        self._looks_at_out = self._reads_out or bool(self._sized_by_out)
        # A weak reference lets the packed weights go as soon as the plan does.
        plan: Any = weakref.proxy(self)
        self._bound_to = functools.lru_cache(64)(functools.partial(Plan._fit, plan))
        self._last = self._bind(problem)

    def _pack(self, tensor: Tensor, array: Array) -> Array:
        if tensor.name not in self._job.packings:
            return memory.copied(array, tensor)
        job = self._job.packings[tensor.name]
        (packed,) = job.problem.outputs
        result = memory.allocator(packed)()
        call = binding.bind(job, {"": self._kernels[tensor.name]}, [tensor], [packed], {})
        _must_run(call, memory.conformed(array, tensor), result)
        return result

    def _call(self, problem: Problem, inputs: Sequence[Tensor]) -> _native.Program:
        job = self._job.resized(problem)
        return binding.bind(job, self._kernels, inputs, problem.outputs, self._packed)

    def _bind(self, problem: Problem) -> _Bound:
        inputs = tuple(t for t in problem.inputs if t.name not in (*self._packed, PREVIOUS_OUT))
        call = binding.DECLINES_ALL if problem.empty else self._call(problem, inputs)
        return _Bound(problem, inputs, call, tuple(map(memory.allocator, problem.outputs)))

    def _bound_for(self, arrays: Sequence[Array], out: Any) -> _Bound:
        named = {t.name: array.shape for t, array in zip(self._last.inputs, arrays, strict=True)}
        if self._sized_by_out and out is not None:
            first = out[0] if isinstance(out, tuple | list) and out else out
            named[self._problem.outputs[0].name] = np_arrays.as_array("out", first).shape
        return self._bound_to(*named.items())

    def _fit(self, *shapes: tuple[str, tuple[int, ...]]) -> _Bound:
        named = dict(shapes)
        constants = {name: array.shape for name, array in self._constants.items()}
        bound = self._bind(sizes.fitted(self._problem, named | constants))
        for tensor in bound.inputs:
            _check_shape(tensor.name, named[tensor.name], tensor)
        for tensor in bound.problem.inputs:
            if tensor.name in self._constants:
                _check_shape(tensor.name, self._constants[tensor.name].shape, tensor)
        return bound

    def _check_and_run(self, given: Sequence[Any], out: Any) -> Any:
        """Convert whatever the kernels cannot take as it is, or say why it is wrong."""
        _check_count(self._last.inputs, given)
        names = [tensor.name for tensor in self._last.inputs]
        arrays = list(map(np_arrays.as_array, names, given))
        self._last = bound = self._bound_for(arrays, out)
        problem = bound.problem
        for tensor, array in zip(bound.inputs, arrays, strict=True):
            np_arrays.check_type(replace(tensor, quantization=None), array)
        if out is None and self._reads_out:
            raise ValueError("the sum post-op adds what out holds, so it needs out=")
        targets = [] if out is None else _checked_outputs(out, bound, arrays)

        inputs = list(map(memory.conformed, arrays, bound.inputs))
        problem.check_values(self._constants | dict(zip(names, inputs, strict=True)))
        results = [
            memory.conformed_apart(target, tensor, inputs)
            for target, tensor in zip(targets, problem.outputs, strict=False)
        ]
        results = results or [allocate() for allocate in bound.allocators]
        if problem.empty:
            scales = [part for tensor in problem.outputs for part in tensor.parameters[:1]]
            for result, tensor in zip(results, problem.outputs, strict=True):
                np_arrays.storage_of(result).fill(tensor in scales)
        else:
            _must_run(bound.call, *inputs, *results)
        for target, result in zip(targets, results, strict=False):
            if result is not target:
                memory.assign(target, result)
        if out is not None:
            return tuple(out) if len(results) > 1 else out
        return tuple(results) if len(results) > 1 else results[0]


def _check_count(tensors: Sequence[Tensor], given: Sequence[Any]) -> None:
    if len(given) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        raise TypeError(f"the plan takes {len(tensors)} arrays ({names}), not {len(given)}")


def _listed(out: Any, outputs: Sequence[Tensor]) -> Sequence[Any]:
    if len(outputs) == 1:
        return [out]
    if not (isinstance(out, tuple | list) and len(out) == len(outputs)):
        raise TypeError(f"out must be a tuple ({', '.join(tensor.name for tensor in outputs)})")
    return out


def _checked_outputs(out: Any, bound: _Bound, arrays: Sequence[Array]) -> list[Array]:
    outputs = bound.problem.outputs
    others = list(zip(bound.inputs, arrays, strict=True))
    targets = []
    for i, (tensor, value) in enumerate(zip(outputs, _listed(out, outputs), strict=True)):
        name = f"out[{i}]" if len(outputs) > 1 else "out"
        target = np_arrays.as_writable(name, value)
        np_arrays.dtype_of(name, target, [tensor.dtype])
        if target.shape != tensor.shape:
            raise ValueError(f"{name} has shape {target.shape}, but the result has {tensor.shape}")
        for other, array in others:
            itself = other.in_place and np_arrays.same_elements(array, target)
            if not itself and np_arrays.overlap(array, target):
                raise ValueError(f"{name} overlaps {other.name}; give it memory of its own")
        others.append((replace(tensor, name=name), target))
        targets.append(target)
    return targets


def _check_shape(name: str, shape: tuple[int, ...], tensor: Tensor) -> None:
    if shape != tensor.shape:
        raise ValueError(f"{name} has shape {shape}, but the plan needs {tensor.shape}")


def _must_run(call: _native.Program, *arrays: Array) -> None:
    if not call.run(*arrays):
        raise RuntimeError("the runtime declined arrays that had been checked")
