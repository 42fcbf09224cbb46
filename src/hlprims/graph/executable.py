"""A program that is ready to run: its kernels loaded, and its constants packed."""

import math
import operator
import weakref
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import binding, kernels
from hlprims.engine.assembler import value_of
from hlprims.engine.memory import CACHE_LINE
from hlprims.engine.program import Block, Program
from hlprims.engine.progress import progress
from hlprims.generators.job import Job
from hlprims.graph.lowering.jobs import at_sizes
from hlprims.graph.scheduling import Layer
from hlprims.problems import dims
from hlprims.problems.tensor import round_up
from hlprims.runtime import _native

Array = NDArray[Any]
Maker = Callable[[deque[Array]], Array]
FEW_KERNELS = 4
"""So many are compiled as they are loaded, sooner than other processes could start."""
SAMPLED_BYTES = 256
ALIGNED_BYTES = 64 << 10
"""A smaller output gains less from starting on a cache line than it costs to put it there."""
UNBOUND = -(2**63)
"""In the table of sizes, a symbol that no step has bound yet."""


class Resources:
    """What the programs of one model share, whatever their sizes."""

    def __init__(self) -> None:
        self.constants = weakref.WeakValueDictionary[Hashable, Array]()
        self.workspaces: list[_native.Workspace] = []
        """One for each call that has run at the same time as others."""
        self.spares = defaultdict[int, deque[Array]](lambda: deque(maxlen=1))
        """For each output, the memory of a large one that the caller has dropped."""

    def packed(self, blocks: Sequence[Block]) -> dict[Block, Array]:
        """Return constants as kernels read them. Equal ones are held once.

        The first program's lie in the order of their use, so that a layer which prefetches past its
        own weights gets the next one's. Later programs bring few that are new.
        """
        sizes = [round_up(block.nbytes, CACHE_LINE) for block in blocks]
        free, found = None if self.constants else _memory(sum(sizes)), {}
        for block, size in zip(blocks, sizes, strict=True):
            made = _memory(block.nbytes) if free is None else free[: block.nbytes]
            found[block] = self._held(_pack(block, made))
            if free is not None and found[block] is made:
                free = free[size:]
        return found

    def _held(self, made: Array) -> Array:
        # Hashing all of it would take longer than packing it.
        sample = made.size, made[:: made.size // SAMPLED_BYTES | 1].tobytes()
        held = self.constants.setdefault(sample, made)
        return held if held is made or np.array_equal(held, made) else made


def _pack(block: Block, into: Array) -> Array:
    if block.packing:
        source, packed = block.packing.operands
        target = packed._replace(block=Block(block.nbytes, data=into))
        program = Program([], [], [replace(block.packing, operands=[source, target])])
        binding.linked(program, {source.block: source.block.raw(), target.block: into})[0].run()
    else:
        into[:] = block.raw()
    return into


def compile_kernels(programs: Iterable[Program]) -> None:
    """Compile on all cores whatever the cache lacks."""
    every = (call.kernel for program in programs for call in program.calls())
    wanted = list({kernel: None for kernel in every if isinstance(kernel, Job)})
    if kernels.count_missing(wanted) > FEW_KERNELS:
        list(progress(kernels.compile_all(wanted), len(wanted), "Compiling layers"))


class Executable:
    """It may be called from many threads at once."""

    def __init__(self, program: Program, resources: Resources) -> None:
        self.inputs, self.outputs = program.inputs, [each.tensor for each in program.outputs]
        self.layers: list[Layer] = [call.label for call in program.calls()]
        constants = resources.packed(program.constants())
        self.constant_bytes = sum({id(a): a.nbytes for a in constants.values()}.values())
        self._native, code = binding.linked(program, constants)
        self._symbols, self._table = code.symbols, array("q", bytes(8 * len(code.stages)))
        for atom, term in code.symbols.items():
            self._table[term // 2] = UNBOUND if atom.stage else 0
        self._made = [
            (tensor.numpy_dtype, tuple(map(tuple, terms)))
            for tensor, terms in zip(program.arrays, code.arrays, strict=True)
        ][len(program.inputs) :]
        self._in_arena = [
            (place, each.tensor.numpy_dtype, *terms)
            for place, (each, terms) in enumerate(zip(program.outputs, code.outputs, strict=True))
            if each.block.slot is None
        ]
        self._workspaces = resources.workspaces
        self._spares = [resources.spares[place] for place in range(len(self._made))]
        self._latest: tuple[array[int] | None, list[Maker]] = None, []

    def __call__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Array] | None = None,
        seconds: Array | None = None,
        symbols: Sequence[int] = (),
    ) -> list[Array] | None:
        """Return None unless the program is for such arrays. `seconds` gets each layer's time."""
        sizes = array("q", symbols) + self._table[len(symbols) :] if symbols else self._table[:]
        return self._run(sizes, inputs, outputs, seconds)

    def bound_sizes(self, inputs: Sequence[Array]) -> dict[str, int]:
        """Return the values that a run gives to symbols, as far as it gets."""
        self._run(sizes := self._table[:], inputs, None, None)
        values = ((atom.text, value_of(term, sizes)) for atom, term in self._symbols.items())
        return {name: value for name, value in values if value != UNBOUND}

    def arena_bytes(self, inputs: Sequence[Array]) -> int:
        return self._native.measure(self._table[:], *inputs)

    def time(self, inputs: Sequence[Array], runs: int = 5) -> Array:
        """Return each layer's shortest time within a whole run, so with its weights cold."""
        seconds = np.zeros((runs, len(self.layers)))
        for row in seconds:
            self(inputs, seconds=row)
        return np.asarray(seconds.min(0))

    def layers_at(self, inputs: Sequence[Array]) -> dict[int, Layer]:
        """Return by their places those that run on such inputs, with numbers for the symbols."""
        pairs = zip(self.inputs, inputs, strict=True)
        return self.layers_with(
            {str(s): n for t, a in pairs for s, n in zip(t.shape, a.shape, strict=True)}
        )

    def layers_with(self, values: Mapping[str, int]) -> dict[int, Layer]:
        def number(size: int) -> int:
            return dims.at(size, values)

        running = ((i, layer) for i, layer in enumerate(self.layers) if number(layer.condition) > 0)
        return {i: layer._replace(recipe=at_sizes(layer.recipe, number)) for i, layer in running}

    def _run(
        self,
        sizes: "array[int]",
        inputs: Sequence[Any],
        outputs: Sequence[Array] | None,
        seconds: Array | None,
    ) -> list[Array] | None:
        # A model leaves the caches cold, where each step in Python costs microseconds. So all that
        # follows from the sizes is kept, and a program that has none is measured only once.
        known, makers = self._latest
        if sizes or known is None:
            if self._native.measure(sizes, *inputs) < 0:
                return None
            if sizes != known:
                # A decoder has a new size at each step, and many outputs of one shape.
                distinct = {each: _maker(sizes, *each) for each in set(self._made)}
                makers = [*map(distinct.__getitem__, self._made)]
                self._latest = sizes[:], makers
        results = [*(map(operator.call, makers, self._spares) if outputs is None else outputs)]
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _native.Workspace()
        try:
            if not self._native.run_in(sizes, workspace, seconds, *inputs, *results):
                return None
            for place, dtype, slot, offset, terms in self._in_arena:
                shape = [value_of(term, sizes) for term in terms]
                start = value_of(offset, sizes) if all(shape) else 0
                results.insert(place, np.ndarray(shape, dtype, workspace.view(slot), start).copy())
            return results
        except (MemoryError, RuntimeError, ValueError) as error:
            if not 0 <= (failed := workspace.failed_call()) < len(self.layers):
                raise
            where = "".join(f"{o.operation} {o.layer!r}: " for o in self.layers[failed].origins[:1])
            raise type(error)(f"{where}{error}") from None
        finally:
            self._workspaces.append(workspace)


def _maker(sizes: Sequence[int], dtype: np.dtype[Any], geometry: Sequence[Sequence[int]]) -> Maker:
    """Return a function that allocates an output."""
    shape, strides = (tuple(value_of(term, sizes) for term in terms) for terms in geometry)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < ALIGNED_BYTES and np.empty(shape, dtype).strides == strides:
        return lambda _: np.empty(shape, dtype)
    return lambda spare: np.ndarray(shape, dtype, _lent(nbytes, spare), 0, strides)


def _lent(nbytes: int, spare: deque[Array]) -> Array:
    """Return memory that goes back to `spare` when its last view is dropped.

    malloc would hand it to the system, and a fresh page costs several times its copy.
    """
    try:
        memory = spare.pop()
    except IndexError:
        memory = _memory(nbytes)
    if not nbytes <= len(memory) <= 2 * nbytes:
        memory = _memory(nbytes + nbytes // 8)  # A cache grows with each token.
    # NumPy points a view to the first array along its bases that has no array as its own.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, spare.append, memory).atexit = False
    return loan


def _memory(nbytes: int) -> Array:
    """It starts on a cache line."""
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    return raw[-_native.address(raw) % CACHE_LINE :][:nbytes]
