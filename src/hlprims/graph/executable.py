"""A program that is ready to run: its kernels loaded, and its constants packed."""

import hashlib
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from hlprims.engine import binding, kernels, memory
from hlprims.engine.recipe import Recipe
from hlprims.graph.ir import Origin
from hlprims.graph.jobs import Jobs
from hlprims.graph.program import Block, Port, Program, Step
from hlprims.problems.tensor import Tensor, ordered
from hlprims.runtime import _native

Array = NDArray[Any]
FEW_KERNELS = 4
"""So many are compiled as they are loaded, sooner than other processes could start."""


class Layer(NamedTuple):
    """What a report says of a step."""

    origins: Sequence[Origin]
    recipe: Recipe | None
    algorithm: str


class Resources:
    """What the programs of one model share, whatever their sizes."""

    def __init__(self, sizes: str) -> None:
        self.jobs = Jobs(sizes)
        self.constants = weakref.WeakValueDictionary[Hashable, Array]()
        self.arenas: list[Array] = []
        """One for each call that has run at the same time as others."""

    def compile(self, programs: Iterable[Program]) -> None:
        """Compile on all cores whatever the cache lacks."""
        wanted = list({step.compiled: None for program in programs for step in program.steps})
        if kernels.count_missing(wanted) <= FEW_KERNELS:
            return
        console = Console(stderr=True)
        is_hidden = not (console.is_terminal or console.is_jupyter)
        made = kernels.compile_all(wanted)
        for _ in track(
            made,
            "Compiling layers",
            len(wanted),
            console=console,
            transient=True,
            disable=is_hidden,
        ):
            pass

    def constant(self, block: Block) -> Array:
        source = block.packing.operands[0].block if block.packing else block
        raw = source.raw()
        key = (hashlib.sha256(raw.data).digest(), block.packing and block.packing.job)
        if (held := self.constants.get(key)) is not None:
            return held
        held = _memory(block.nbytes)
        if block.packing:
            ends = {source: raw, block.packing.operands[1].block: held}
            _bound([block.packing], [], ends).run()
        else:
            held[:] = raw
        self.constants[key] = held  # Only when it is whole: a fork or an error may come first.
        return held


class Executable:
    """It may be called from many threads at once."""

    def __init__(self, program: Program, resources: Resources) -> None:
        self.inputs, self.outputs, self.arena_bytes = (
            program.inputs,
            program.outputs,
            program.arena_bytes,
        )
        self.layers = [Layer(s.origins, s.recipe, s.job.algorithm) for s in program.steps]
        constants = {block: resources.constant(block) for block in program.constants()}
        self.constant_bytes = sum({id(a): a.nbytes for a in constants.values()}.values())
        self._tensors = list(map(_tensor, program.inputs + program.outputs))
        self._allocators = list(map(memory.allocator, self._tensors[len(self.inputs) :]))
        expected = [
            binding.expectation(t, i >= len(self.inputs)) for i, t in enumerate(self._tensors)
        ]
        arena = binding.expectation(Tensor("arena", (self.arena_bytes,), dtype="uint8"), True)
        self._call, self._arenas = (
            _bound(program.steps, [*expected, arena], constants),
            resources.arenas,
        )

    def __call__(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None = None,
        seconds: Array | None = None,
    ) -> Sequence[Any]:
        """The inputs have the right shapes and types. `seconds` gets the time of each layer."""
        results = [allocate() for allocate in self._allocators] if outputs is None else outputs
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = _memory(self.arena_bytes)
        if arena.size < self.arena_bytes:
            arena = _memory(self.arena_bytes)
        try:
            rest = (*results, arena[: self.arena_bytes], *([] if seconds is None else [seconds]))
            run = self._call.run if seconds is None else self._call.time
            if not (
                run(*inputs, *rest) or run(*map(memory.conformed, inputs, self._tensors), *rest)
            ):
                raise RuntimeError("the runtime declined arrays that had been checked")
        finally:
            self._arenas.append(arena)
        return results

    def time(self, inputs: Sequence[Array], runs: int = 5) -> Array:
        """Return each layer's shortest time within a whole run, so with its weights cold."""
        seconds = np.zeros((runs, len(self.layers)))
        for row in seconds:
            self(inputs, seconds=row)
        return np.asarray(seconds.min(0))


def _tensor(port: Port) -> Tensor:
    return Tensor("", port.shape, ordered(port.order), port.dtype)


def _memory(nbytes: int) -> Array:
    return np.asarray(memory.allocator(Tensor("", (nbytes,), dtype="uint8"))())


def _bound(
    steps: Sequence[Step], expected: Sequence[Any], constants: dict[Block, Array]
) -> _native.Call:
    """The last of the expected arrays is the arena."""

    def located(block: Block) -> tuple[int, int]:
        if block in constants:
            return binding.NO_SLOT, _native.address(constants[block])
        return (len(expected) - 1, block.offset) if block.slot is None else (block.slot, 0)

    calls = []
    for step in steps:
        places = (located(operand.block) for operand in step.operands)
        operands = (
            binding.operand(slot, o.tensor, start + o.offset)
            for (slot, start), o in zip(places, step.operands, strict=True)
        )
        calls.append((kernels.load(step.compiled), tuple(operands)))
    return _native.Call(tuple(expected), tuple(constants.values()), (), tuple(calls))
