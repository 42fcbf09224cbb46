"""A program: steps on blocks of memory, at sizes that may be expressions.

A plan is a program of one call, and a model one of many, with branches and loops.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlprims.problems import dims
from hlprims.problems.tensor import Tensor


@dataclass(eq=False)
class Block:
    nbytes: int
    slot: int | None = None
    """If it is the caller's: its place among the program's arrays."""
    data: NDArray[Any] | None = None
    """If it is a constant: an array that spans those bytes."""
    packing: "Call | None" = None
    """If it is a constant in a kernel's own layout: the call that makes it from another."""

    def raw(self) -> NDArray[Any]:
        """Return a constant's bytes. What lies in its gaps is not the model's, so those are 0."""
        data = self.data
        assert data is not None
        if data.nbytes == self.nbytes:
            return data.ravel("K").view(np.uint8)
        raw = np.zeros(self.nbytes, np.uint8)
        np.ndarray(data.shape, data.dtype, raw, 0, data.strides)[...] = data
        return raw

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.packing is not None

    @property
    def is_in_arena(self) -> bool:
        return self.slot is None and not self.is_constant

    @property
    def is_in_room(self) -> bool:
        """Whether it is one of the arena's that lie apart, since a step must tell their sizes."""
        return self.is_in_arena and dims.stage(self.nbytes) > 0


class Operand(NamedTuple):
    block: Block
    offset: int
    tensor: Tensor
    """As the kernel sees it."""


@dataclass(eq=False)
class Call:
    """It is skipped when its last operand is empty."""

    kernel: Hashable
    """A nominal job, a loaded kernel, or the name of one in `runtime/c/builtins`."""
    operands: Sequence[Operand]
    label: Any = None
    """What a report says of it."""
    flushes_denormals: bool = False
    """Whether a denormal operand or result counts as 0 while the kernel runs."""
    takes_threads: bool = True
    """Whether the count of threads comes before the operands. A bundle's entry finds it itself."""


class Store(NamedTuple):
    """Writes sizes to memory, as int64 or int32."""

    target: Operand
    sizes: Sequence[int]


class Bind(NamedTuple):
    """Gives the symbols of one stage their values, and works out all that follows from them."""

    symbols: Sequence[int]
    sources: Sequence[int | Operand]
    """Sizes, or single elements of int64 or bool."""


class Branch(NamedTuple):
    condition: int
    """It holds where it is above 0."""
    then: "Sequence[Step]"
    otherwise: "Sequence[Step]"


class Loop(NamedTuple):
    condition: int
    """The body runs while it is above 0."""
    body: "Sequence[Step]"


class Fail(NamedTuple):
    """Says why a branch cannot be taken at these sizes."""

    message: str


Step: TypeAlias = Call | Store | Bind | Branch | Loop | Fail


@dataclass(frozen=True)
class Program:
    inputs: Sequence[Tensor]
    outputs: Sequence[Operand]
    """Each is the caller's, or lies in the arena if a step must run to tell its size."""
    steps: Sequence[Step]
    guards: Sequence[int] = ()
    """The program holds for the sizes at which each of these is at least 0."""
    symbols: Sequence[int] = ()
    """Those that a caller in C gives as numbers, which head the table of sizes in this order."""

    @property
    def arrays(self) -> list[Tensor]:
        """Those that a caller gives, by slot. An axis that is just a symbol gives its value."""
        return [*self.inputs, *(o.tensor for o in self.outputs if o.block.slot is not None)]

    def calls(self) -> list[Call]:
        return [step for step in every_step(self.steps) if isinstance(step, Call)]

    def constants(self) -> list[Block]:
        """Return those that the steps read."""
        blocks = (o.block for step in every_step(self.steps) for o in operands_of(step))
        return [*{block: None for block in blocks if block.is_constant}]


def bodies_of(step: Step) -> Sequence[Sequence[Step]]:
    return step[1:] if isinstance(step, Branch | Loop) else ()


def every_step(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from every_step(body)


def operands_of(step: Step) -> Sequence[Operand]:
    if isinstance(step, Bind):
        return [source for source in step.sources if isinstance(source, Operand)]
    if isinstance(step, Store):
        return [step.target]
    return step.operands if isinstance(step, Call) else ()
