"""Hands a program to the C runtime, with its kernels and constants."""

from array import array as pack
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from hlprims.engine import kernels
from hlprims.engine.arrays import Array, Blocked, storage_of
from hlprims.engine.assembler import NO_SLOT, Code
from hlprims.engine.program import Block, Call, Operand, Program
from hlprims.generators.job import Job
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor
from hlprims.runtime import _native

_INPUT, _IN_PLACE_INPUT, _OUTPUT = range(3)


class Signature(Protocol):
    """The arrays that a kernel takes, and the kernels that pack some of them, as in a `Job`."""

    @property
    def inputs(self) -> tuple[Tensor, ...]: ...
    @property
    def outputs(self) -> tuple[Tensor, ...]: ...
    @property
    def packings(self) -> Mapping[str, "Signature"]: ...


def bind(
    job: Signature,
    loaded: Mapping[str, _native.Kernel],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    constants: Mapping[str, Array],
) -> _native.Program:
    """Return a program that takes `inputs` and then `outputs`, as the user's arrays hold them.

    `loaded` holds the job's own kernel under "", and those of its packings by name. `constants` are
    already packed; any other input that needs it is packed into the arena at each call.
    """
    results = [Operand(Block(t.span, slot), 0, t) for slot, t in enumerate(outputs, len(inputs))]
    blocks = {tensor.name: Block(tensor.span, slot) for slot, tensor in enumerate(inputs)}
    blocks[PREVIOUS_OUT], held, steps = results[0].block, {}, []
    for tensor in job.inputs:
        name = tensor.name
        if name in constants:
            blocks[name] = Block(tensor.span, data=storage_of(constants[name]))
            held[blocks[name]] = blocks[name].data
        elif packing := job.packings.get(name):
            source, blocks[name] = Operand(blocks[name], 0, packing.inputs[0]), Block(tensor.nbytes)
            steps.append(Call(loaded[name], [source, Operand(blocks[name], 0, packing.outputs[0])]))
    operands = [Operand(blocks[tensor.name], 0, tensor) for tensor in job.inputs]
    operands += (result._replace(tensor=t) for result, t in zip(results, job.outputs, strict=True))
    return linked(Program(inputs, results, [*steps, Call(loaded[""], operands)]), held)[0]


def linked(program: Program, constants: Mapping[Block, Any]) -> tuple[_native.Program, Code]:
    """Load the program's kernels. `constants` has an array for each block that is one."""
    code = Code(program, lambda block: (NO_SLOT, _native.address(constants[block])))
    expected = []
    for slot, (tensor, terms) in enumerate(zip(program.arrays, code.arrays, strict=True)):
        is_output, is_blocked = slot >= len(program.inputs), tensor.layout in CHANNEL_BLOCKS
        role = _OUTPUT if is_output else _IN_PLACE_INPUT if tensor.in_place else _INPUT
        kind, logical = (Blocked, tensor.shape) if is_blocked else (np.ndarray, None)
        expected.append((kind, tensor.numpy_dtype, logical, role, *map(_packed, terms)))
    counts, loaded = (code.given_sizes, len(code.stages)), tuple(map(_kernel, code.kernels))
    held = tuple(constants.values())
    return _native.Program(tuple(expected), _packed(code.words), loaded, *counts, held), code


def _packed(words: Sequence[int]) -> bytes:
    return pack("q", words).tobytes()


def _kernel(kernel: Hashable) -> Any:
    if isinstance(kernel, str):
        return _native.load(_native.__file__, f"{kernel}_argv")
    return kernels.load(kernel) if isinstance(kernel, Job) else kernel


DECLINES_ALL = linked(Program([], [], [], [-1]), {})[0]
