"""A model as a list of kernel calls on blocks of memory, and the plan of its one arena."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.memory import CACHE_LINE
from hlprims.engine.recipe import Recipe
from hlprims.generators.job import Job
from hlprims.graph.ir import Origin
from hlprims.problems.tensor import Tensor, round_up


@dataclass(eq=False)
class Block:
    nbytes: int
    slot: int | None = None
    """If it is an input or an output: its place among the inputs and then the outputs."""
    data: NDArray[Any] | None = None
    """If it is a constant: an array that starts with those bytes."""
    packing: "Step | None" = None
    """If it is a constant in a kernel's own layout: the call that makes it from another."""
    offset: int = 0
    """In the arena, which holds all the others."""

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
    def is_in_arena(self) -> bool:
        return self.slot is None and self.data is None and self.packing is None


class Operand(NamedTuple):
    block: Block
    offset: int
    tensor: Tensor
    """As the kernel sees it."""


@dataclass(eq=False)
class Step:
    job: Job
    compiled: Job
    """The job whose kernel serves, which may have been planned for other run-time sizes."""
    operands: list[Operand]
    recipe: Recipe | None = None
    origins: Sequence[Origin] = ()


class Port(NamedTuple):
    """An input or an output, which is dense with its axes in this order."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...]


@dataclass
class Program:
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    arena_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.arena_bytes = _plan_arena(self.steps)
        for step in [*self.steps, *(block.packing for block in self.constants() if block.packing)]:
            for block, offset, tensor in step.operands:
                if not 0 <= offset <= block.nbytes - tensor.span:
                    raise AssertionError(f"{tensor.name} of {step.job} does not fit its block")

    def constants(self) -> list[Block]:
        """Return those that the steps read."""
        blocks = (operand.block for step in self.steps for operand in step.operands)
        return [*{b: None for b in blocks if b.data is not None or b.packing}]


def _plan_arena(steps: Sequence[Step]) -> int:
    """Place the largest blocks first, each as low as those that are alive with it allow."""
    lives: dict[Block, range] = {}
    for time, step in enumerate(steps):
        for block in (operand.block for operand in step.operands if operand.block.is_in_arena):
            lives[block] = range(lives[block].start if block in lives else time, time + 1)
    alive: list[list[Block]] = [[] for _ in steps]
    for block in sorted(lives, key=lambda block: -block.nbytes):
        block.offset = 0
        for other in sorted(
            {b for time in lives[block] for b in alive[time]}, key=lambda b: b.offset
        ):
            if other.offset >= block.offset + block.nbytes:
                break
            block.offset = max(block.offset, round_up(other.offset + other.nbytes, CACHE_LINE))
        for time in lives[block]:
            alive[time].append(block)
    return max((block.offset + block.nbytes for block in lives), default=0)
