"""Hands a program to the C runtime, with its kernels and constants."""

from array import array as pack
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from hlprims.engine import kernels
from hlprims.engine.arrays import Blocked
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


def program_of(
    job: Signature,
    loaded: Mapping[str, Hashable],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    constants: Mapping[str, Block],
    batches: Mapping[str, int] = {},
    stored: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Program:
    """Return a program that takes `inputs` and then `outputs`, as the user's arrays hold them.

    `loaded` holds the job's own kernel under "", and those of its packings by name. `constants` are
    already packed; any other input that needs it is packed into the arena at each call. `batches`
    are those of a `Symbolic` problem, and `stored` is that of a job with pitches.
    """

    def operand(block: Block, tensor: Tensor) -> Operand:
        return Operand(block, 0, stored(tensor.resized(batches) if batches else tensor))

    inputs = [stored(tensor.resized(batches) if batches else tensor) for tensor in inputs]
    outputs = list(map(stored, outputs))
    results = [Operand(Block(t.span, slot), 0, t) for slot, t in enumerate(outputs, len(inputs))]
    blocks = {tensor.name: Block(tensor.span, slot) for slot, tensor in enumerate(inputs)}
    blocks |= {PREVIOUS_OUT: results[0].block, **constants}
    steps = []
    for name, packing in job.packings.items():
        if name not in constants:
            source, blocks[name] = blocks[name], Block(packing.outputs[0].resized(batches).nbytes)
            ends = map(operand, (source, blocks[name]), packing.inputs + packing.outputs)
            steps.append(Call(loaded[name], list(ends)))
    operands = [operand(blocks[tensor.name], tensor) for tensor in job.inputs]
    operands += (operand(result.block, t) for result, t in zip(results, job.outputs, strict=True))
    return Program(inputs, results, [*steps, Call(loaded[""], operands)])


def linked(
    program: Program, constants: Mapping[Block, Any] | None = None
) -> tuple[_native.Program, Code]:
    """Load the program's kernels. `constants` has the blocks' arrays, if not their own `data`."""
    constants = constants or {block: block.data for block in program.constants()}
    code = Code(program, lambda block: (NO_SLOT, _native.address(constants[block])))
    expected: list[Any] = []
    for slot, (tensor, terms) in enumerate(zip(program.arrays, code.arrays, strict=True)):
        is_output, is_blocked = slot >= len(program.inputs), tensor.layout in CHANNEL_BLOCKS
        role = _OUTPUT if is_output else _IN_PLACE_INPUT if tensor.in_place else _INPUT
        kind, channels = (Blocked, tensor.shape[1]) if is_blocked else (np.ndarray, None)
        expected.append((kind, tensor.numpy_dtype, channels, role, *map(_packed, terms)))
    counts, loaded = (code.given_sizes, len(code.stages)), tuple(map(_kernel, code.kernels))
    held = tuple(constants.values())
    return _native.Program(tuple(expected), _packed(code.words), loaded, *counts, held), code


def _packed(words: Sequence[int]) -> bytes:
    return pack("q", words).tobytes()


def _kernel(kernel: Hashable) -> Any:
    if isinstance(kernel, str):
        return _native.load(_native.__file__, f"hlp_{kernel}_argv")
    return kernels.load(kernel) if isinstance(kernel, Job) else kernel
