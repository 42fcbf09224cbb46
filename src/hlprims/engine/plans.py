"""A plan: a problem with its kernels loaded and its constants packed."""

from array import array as pack
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hlprims.engine import arrays as np_arrays
from hlprims.engine import binding, kernels, memory, quantized
from hlprims.engine.arrays import Array
from hlprims.engine.assembler import value_of
from hlprims.engine.program import Block, Program
from hlprims.engine.recipe import Recipe
from hlprims.generators.job import Job
from hlprims.problems import dims, sizes
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native


@dataclass
class _Checked:
    """What Python works out for a call that the runtime declines."""

    shapes: Mapping[str, tuple[int, ...]]
    problem: Problem
    inputs: Sequence[Tensor]
    allocators: tuple[Callable[[], Array], ...]
    program: _native.Program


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
        if self._is_simple and (out is not None or not self._reads_out):
            # The commonest call is spared a frame, which is a tenth of its overhead.
            result = self._allocators[0]() if out is None else out
            return result if self._program.run(*arrays, result) else self._run_anew(arrays, out)
        return (self._run_quantized if self._is_quantized else self._run)(arrays, out)

    def _run(self, arrays: Sequence[Any], out: Any) -> Any:
        # The C runtime takes arrays of any size that lie as they should. New results are first
        # tried at the size of the last ones.
        if self._checks_values or (out is None and self._reads_out):
            return self._check_and_run(arrays, out)
        count = len(self._allocators)
        given = (out,) if count == 1 else out
        results = tuple([make() for make in self._allocators]) if out is None else given
        if (
            type(results) is tuple
            and len(results) == count
            and self._program.run(*arrays, *results)
        ):
            return results if count > 1 else results[0]
        return self._run_anew(arrays, out)

    def _run_anew(self, arrays: Sequence[Any], out: Any) -> Any:
        if out is None and (results := self._run_measured(arrays)):
            return results if len(results) > 1 else results[0]
        return self._check_and_run(arrays, out)

    def _run_measured(self, arrays: Sequence[Any]) -> tuple[Array, ...]:
        """Have the runtime work out the sizes of the results. There are none if it declines."""
        table = self._table[:]
        if len(arrays) != len(self._inputs) or self._program.measure(table, *arrays) < 0:
            return ()
        self._allocators = allocators = tuple(
            memory.allocator(tensor, [[value_of(term, table) for term in each] for each in terms])
            for tensor, terms in zip(self._problem.outputs, self._output_terms, strict=True)
        )
        results = tuple(allocate() for allocate in allocators)
        return results if self._program.run(*arrays, *results) else ()

    def _run_quantized(self, given: Sequence[Any], out: Any) -> Any:
        _check_count(self._arguments, given)
        parts = self._constants | quantized.taken_apart(self._arguments, given)
        outputs, results = self._problem.outputs, self._results
        outs = [None] * len(results) if out is None else _listed(out, results)
        memory = None
        if out is not None:
            memory = tuple(map(quantized.storage_for, results, [parts] * len(outs), outs))
            memory += tuple(allocate() for allocate in self._allocators[len(outs) :])
        arrays = [parts[tensor.name] for tensor in self._inputs]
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
            f"  any size:  {', '.join(sizes.symbolic(recipe.problem).free)}\n"
            f"  algorithm: {job.algorithm}\n"
            f"  target:    {job.target.name}\n"
            f"  schedule:  {job.schedule}, {job.origin}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._recipe, self._given)

    def _at(self, recipe: Recipe) -> "Plan":
        """Return the same program, with another example of the sizes that no input shows."""
        plan = Plan.__new__(Plan)
        vars(plan).update(vars(self), _recipe=recipe)
        plan._set_example(recipe.problem)
        return plan

    def _set_example(self, problem: Problem) -> None:
        self._problem, self._allocators = problem, tuple(map(memory.allocator, problem.outputs))
        self._last: _Checked | None = None

    def _prepare(self, problem: Problem, constants: Mapping[str, Array]) -> None:
        self._set_example(problem)
        self._given, tensors = dict(constants), problem.inputs
        self._arguments = [t for t in quantized.arguments(problem) if t.name not in constants]
        found = {part.name for tensor in problem.outputs for part in tensor.parameters}
        self._results = [tensor for tensor in problem.outputs if tensor.name not in found]
        self._is_quantized = any(tensor.quantization for tensor in tensors + problem.outputs)
        fixed = [tensor for tensor in tensors if tensor.name in constants]
        self._constants = constants = quantized.taken_apart(
            fixed, [constants[t.name] for t in fixed]
        )
        fixed = [tensor for tensor in tensors if tensor.name in constants]
        self._packed = {t.name: self._pack(t, constants[t.name]) for t in fixed}
        self._inputs = self._passed(problem)
        self._reads_out = any(tensor.name == PREVIOUS_OUT for tensor in tensors)
        self._checks_values = problem.checks_values
        is_special = self._is_quantized or self._checks_values
        self._is_simple = len(problem.outputs) == 1 and not is_special

        posed = sizes.Symbolic(problem, [label for tensor in fixed for label in tensor.labels])
        # The input of a strided window may have several sizes for one size of gradient.
        self._is_sized_by_out = bool(posed.hidden([tensor.name for tensor in tensors]))
        with posed.guards.recording():
            program = self._program_of(posed.problem, posed.batches)
        # What is empty is left to Python, and a constant's shape must stay as it is.
        guards = [size - 1 for size in posed.free.values() if not dims.are_fixed([size])]
        for name in (tensor.name for tensor in fixed):
            pairs = zip(posed.shapes[name], constants[name].shape, strict=True)
            guards += (sign * (a - b) for a, b in pairs for sign in (1, -1))
        guards = [guard for guard in (*guards, *posed.conditions) if dims.bounds(guard)[0] < 0]
        self._program, code = binding.linked(replace(program, guards=[*program.guards, *guards]))
        self._table = pack("q", [0] * (len(code.stages) + 1))
        self._output_terms = code.arrays[len(program.inputs) :]

    def _passed(self, problem: Problem) -> list[Tensor]:
        return [t for t in problem.inputs if t.name not in (*self._packed, PREVIOUS_OUT)]

    def _pack(self, tensor: Tensor, array: Array) -> Array:
        if tensor.name not in self._job.packings:
            return memory.copied(array, tensor)
        job = self._job.packings[tensor.name]
        (packed,) = job.problem.outputs
        result = memory.allocator(packed)()
        given = replace(tensor, name=job.inputs[0].name)
        program = binding.program_of(job, {"": self._kernels[tensor.name]}, [given], [packed], {})
        _must_run(binding.linked(program)[0], memory.conformed(array, tensor), result)
        return result

    def _program_of(self, problem: Problem, batches: Mapping[str, int]) -> Program:
        if problem.empty:
            return Program([], [], [], [-1])
        ends = self._passed(problem), problem.outputs, self._blocks()
        job = self._job.resized(problem)
        return binding.program_of(job, self._kernels, *ends, batches, job.stored)

    def _blocks(self) -> dict[str, Block]:
        arrays = {name: np_arrays.storage_of(array) for name, array in self._packed.items()}
        return {name: Block(memory.span_of(data), data=data) for name, data in arrays.items()}

    def _checked(self, arrays: Sequence[Array], out: Any) -> _Checked:
        shapes = {t.name: array.shape for t, array in zip(self._inputs, arrays, strict=True)}
        if self._is_sized_by_out and out is not None:
            first = out[0] if isinstance(out, tuple | list) and out else out
            shapes[self._problem.outputs[0].name] = np_arrays.as_array("out", first).shape
        if (last := self._last) and last.shapes == shapes:
            return last
        given = shapes | {name: array.shape for name, array in self._constants.items()}
        inputs = self._passed(problem := sizes.fitted(self._problem, given))
        for tensor in (*inputs, *(t for t in problem.inputs if t.name in self._constants)):
            _check_shape(tensor.name, given[tensor.name], tensor)
        allocators = tuple(map(memory.allocator, problem.outputs))
        return _Checked(shapes, problem, inputs, allocators, self._program)

    def _check_and_run(self, given: Sequence[Any], out: Any) -> Any:
        """Convert whatever the kernels cannot take as it is, or say why it is wrong."""
        _check_count(self._inputs, given)
        names = [tensor.name for tensor in self._inputs]
        arrays = list(map(np_arrays.as_array, names, given))
        self._last = call = self._checked(arrays, out)
        problem = call.problem
        for tensor, array in zip(call.inputs, arrays, strict=True):
            np_arrays.check_type(replace(tensor, quantization=None), array)
        if out is None and self._reads_out:
            raise ValueError("the sum post-op adds what out holds, so it needs out=")
        targets = [] if out is None else _checked_outputs(out, call, arrays)

        inputs = list(map(memory.conformed, arrays, call.inputs))
        problem.check_values(self._constants | dict(zip(names, inputs, strict=True)))
        results = [
            memory.conformed_apart(target, tensor, inputs)
            for target, tensor in zip(targets, problem.outputs, strict=False)
        ]
        if out is None:
            self._allocators, results = call.allocators, [make() for make in call.allocators]
        if problem.empty:
            scales = [part for tensor in problem.outputs for part in tensor.parameters[:1]]
            for result, tensor in zip(results, problem.outputs, strict=True):
                np_arrays.storage_of(result).fill(tensor in scales)
        elif not call.program.run(*inputs, *results):
            # These sizes are valid but break a guard, as a sum of no terms does.
            call.program = binding.linked(self._program_of(problem, {}))[0]
            _must_run(call.program, *inputs, *results)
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


def _checked_outputs(out: Any, call: _Checked, arrays: Sequence[Array]) -> list[Array]:
    outputs = call.problem.outputs
    others = list(zip(call.inputs, arrays, strict=True))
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


def _must_run(program: _native.Program, *arrays: Array) -> None:
    if not program.run(*arrays):
        raise RuntimeError("the runtime declined arrays that had been checked")
