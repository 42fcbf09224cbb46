"""A program as the 64-bit words that `runtime/c/executor.c` runs, in Python and in bundles.

The words are where the body starts, the bytes of the arena, the count of rooms, and then two lists
of instructions. The first works out all sizes and offsets from those of the arrays, and checks the
guards. The second is the body. A term is twice a number, or one more than twice a place in the
table of sizes.

    ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM   place, term, term
    GUARD         term                        Stop if it is negative
    FIT           timer, room, term           Make the room hold so many bytes, for that call
    JUMP_UNLESS   term, word
    LOAD          place, bytes, slot, offset
    STORE, STORE32   term, slot, offset
    CALL          words, timer, kernel, operands, all their axes, whether it takes the count of
                  threads; for each operand its slot, offset, type, bits and rank, and each axis's
                  extent and stride, innermost first; and last, whether denormals count as 0
    FAIL          text
"""

import enum
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hlprims.engine import arena
from hlprims.engine.memory import CACHE_LINE
from hlprims.engine.program import (
    Bind,
    Block,
    Branch,
    Call,
    Fail,
    Loop,
    Operand,
    Program,
    Step,
    Store,
)
from hlprims.problems import dims
from hlprims.problems.dims import Atom, Dim
from hlprims.problems.tensor import round_up

NO_SLOT = -1
"""With this, an operand's offset is its address. The rooms' slots count down from here."""
_HALIDE_TYPE_CODES = {"i": 0, "f": 2}  # all else is unsigned, as are the floats of 16 bits

Op = enum.IntEnum(
    "Op",
    "END ADD MULTIPLY DIVIDE MINIMUM MAXIMUM GUARD FIT JUMP_UNLESS LOAD STORE CALL FAIL STORE32",
    start=0,
)
_OPS = {"//": Op.DIVIDE, "min": Op.MINIMUM, "max": Op.MAXIMUM}
_FOLDED: dict[Op, Callable[[int, int], int]] = {Op.ADD: int.__add__, Op.MAXIMUM: max}


class Code:
    """`located` gives the slot and the offset of a constant. The arena's follows the arrays'."""

    def __init__(self, program: Program, located: Callable[[Block], tuple[int, int]]) -> None:
        self.kernels: dict[Hashable, int] = {}
        self.stages: list[int] = []
        """That of each place in the table of sizes."""
        self.symbols: dict[Atom, int] = {}
        """Their terms. Those that the arrays give come first."""
        self._located, self._arena = located, len(program.arrays)
        self._terms: dict[Hashable, int] = {}
        self._sizes, self._rooms = defaultdict[int, list[int]](list), arena.rooms(program)
        self.rooms = max(self._rooms.values(), default=0)
        for size in (*program.symbols, *(n for tensor in program.arrays for n in tensor.shape)):
            for atom in dims.symbols(size):
                self._atom(atom)
        self.given_sizes = len(self.symbols)
        for guard in program.guards:
            self._guard(guard)
        self._offsets, self.arena_bytes = self._placed(program)
        self.arrays = [
            [[self.term(size) for size in sizes] for sizes in tensor.geometry]
            for tensor in program.arrays
        ]
        """The terms of each one's shape, and of its strides in bytes."""
        # The first pass finds the sizes that each stage needs, and the second puts them in place.
        for _ in range(2):
            self.words = [0, self.arena_bytes, self.rooms, *self._sizes[0], Op.END]
            self.words[0], self._timers, self._bound = len(self.words), 0, {0}
            self._emit(program.steps)
            self.outputs = [
                (*self._address(output), list(map(self.term, output.tensor.geometry[0])))
                for output in program.outputs
            ]
            """Each one's slot, and the terms of its offset and its shape."""
            self.words.append(Op.END)

    def term(self, size: int) -> int:
        if not isinstance(size, Dim):
            if abs(size) < 2**62:
                return 2 * int(size)
            return self._apply(Op.ADD, self._apply(Op.MULTIPLY, 2 * (size // 4), 8), 2 * (size % 4))
        if size not in self._terms:
            products = []
            for atoms, count in size.terms.items():
                factors = [*map(self._atom, atoms), *[self.term(count)] * (count != 1 or not atoms)]
                products.append(self._reduced(Op.MULTIPLY, factors))
            self._terms[size] = self._reduced(Op.ADD, products)
        return self._terms[size]

    @functools.cached_property
    def _scratch(self) -> int:
        return self._place(0)

    def _reduced(self, op: Op, terms: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._apply, op), terms or [0])

    def _atom(self, atom: Atom) -> int:
        if atom.operator:
            return self._apply(_OPS[atom.operator], *map(self.term, atom.operands))
        if atom not in self.symbols:
            self.symbols[atom] = self._place(atom.stage)
        return self.symbols[atom]

    def _place(self, stage: int) -> int:
        self.stages.append(stage)
        return 2 * len(self.stages) - 1

    def _apply(self, op: Op, a: int, b: int) -> int:
        if not (a % 2 or b % 2) and op in _FOLDED:
            return _FOLDED[op](a, b)
        if (op, a, b) not in self._terms:
            stage = max((self.stages[term // 2] for term in (a, b) if term % 2), default=0)
            self._terms[op, a, b] = result = self._place(stage)
            self._sizes[stage] += op, result // 2, a, b
        return self._terms[op, a, b]

    def _guard(self, size: int) -> None:
        if (Op.GUARD, size) not in self._terms:
            self._terms[Op.GUARD, size] = term = self.term(size)
            self._sizes[dims.stage(size)] += Op.GUARD, term

    def _placed(self, program: Program) -> tuple[dict[Block, int], int]:
        """Return the term of each block's offset, and of the arena's bytes."""
        arena.verify(program, order := arena.ordered(program))
        starts, ends = dict[Block, int](), dict[Block, int]()
        for block, lower in order.items():
            starts[block] = self._reduced(Op.MAXIMUM, [ends[each] for each in lower])
            size = self.term(round_up(block.nbytes, CACHE_LINE))
            ends[block] = self._apply(Op.ADD, starts[block], size)
        covered = {each for lower in order.values() for each in lower}
        return starts, self._reduced(
            Op.MAXIMUM, [*{ends[b]: None for b in order if b not in covered}]
        )

    def _address(self, operand: Operand) -> tuple[int, int]:
        """Prove that an operand fits its block, or else have that checked at each size."""
        block, offset, tensor = operand
        sizes = (block.nbytes, offset, *tensor.extents, *tensor.strides)
        if not self._bound.issuperset(map(dims.stage, sizes)):
            raise AssertionError(f"{tensor} is used before a step has told its sizes")
        ends = [(offset, 0), (block.nbytes, offset + tensor.span)] * (0 not in tensor.shape)
        for larger, smaller in ends:
            if dims.bounds(spare := larger - smaller)[0] >= 0:
                continue
            if dims.stage(spare):
                # It need hold only here. A loop may have bound one side anew since the other.
                self.words += Op.ADD, self._scratch // 2, self.term(larger), self.term(-smaller)
                self.words += Op.GUARD, self._scratch
            elif dims.typical(spare) < 0 and all(map(dims.typical, tensor.shape)):
                raise AssertionError(f"{tensor} does not fit its block")
            else:
                self._guard(spare)
        if block in self._rooms:
            self.words += Op.FIT, self._timers, self._rooms[block], self.term(block.nbytes)
            return NO_SLOT - self._rooms[block], self.term(offset)
        if block.is_in_arena:
            return self._arena, self._apply(Op.ADD, self._offsets[block], self.term(offset))
        slot, start = self._located(block) if block.slot is None else (block.slot, 0)
        return slot, self.term(start + offset)

    def _emit(self, steps: Sequence[Step]) -> None:
        words = self.words
        for step in steps:
            match step:
                case Call():
                    self._call(step)
                case Store(target, sizes):
                    (slot, start), width = self._address(target), target.tensor.numpy_dtype.itemsize
                    for i, size in enumerate(sizes):
                        offset = self._apply(Op.ADD, start, self.term(width * i))
                        words += (
                            Op.STORE if width == 8 else Op.STORE32,
                            self.term(size),
                            slot,
                            offset,
                        )
                case Bind(symbols, sources):
                    for place, source in zip(
                        (self.term(s) // 2 for s in symbols), sources, strict=True
                    ):
                        if isinstance(source, Operand):
                            width = source.tensor.numpy_dtype.itemsize
                            words += Op.LOAD, place, width, *self._address(source)
                        else:
                            words += Op.ADD, place, self.term(source), 0
                    for stage in {*map(dims.stage, symbols)}:
                        words += self._sizes[stage]
                        self._bound.add(stage)
                case Branch(condition, then, otherwise):
                    to_otherwise = self._jump_unless(condition)
                    self._emit(then)
                    to_end = self._jump_unless(0)
                    words[to_otherwise] = len(words)
                    self._emit(otherwise)
                    words[to_end] = len(words)
                case Loop(condition, body):
                    top, to_end = len(words), self._jump_unless(condition)
                    self._emit(body)
                    words += Op.JUMP_UNLESS, 0, top
                    words[to_end] = len(words)
                case Fail(message):
                    text = message.encode(errors="replace")
                    count = len(text) // 8 + 1
                    words += Op.FAIL, *struct.unpack(f"{count}q", text.ljust(8 * count, b"\0"))

    def _jump_unless(self, condition: int) -> int:
        """Return where to write the word that it jumps to."""
        self.words += Op.JUMP_UNLESS, self.term(condition), 0
        return len(self.words) - 1

    def _call(self, call: Call) -> None:
        kernel, tensors = self.kernels.setdefault(call.kernel, len(self.kernels)), []
        for operand in call.operands:
            tensor = operand.tensor
            axes = zip(tensor.extents[::-1], tensor.strides[::-1], strict=True)
            tensors += [*self._address(operand), *type_code(tensor.numpy_dtype), len(tensor.digits)]
            tensors += (self.term(size) for axis in axes for size in axis)
        axes_count = sum(len(operand.tensor.digits) for operand in call.operands)
        head = self._timers, kernel, len(call.operands), axes_count, int(call.takes_threads)
        words = *head, *tensors, int(call.flushes_denormals)
        self.words += Op.CALL, 1 + len(words), *words
        self._timers += 1


def value_of(term: int, sizes: Sequence[int]) -> int:
    return sizes[term // 2] if term % 2 else term // 2


def type_code(dtype: np.dtype[Any]) -> tuple[int, int]:
    kind = "u" if dtype == np.float16 else dtype.kind
    return _HALIDE_TYPE_CODES.get(kind, 1), 8 * dtype.itemsize
