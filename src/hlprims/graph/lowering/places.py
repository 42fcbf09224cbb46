"""Where each value of one graph lies: views, concatenations, and the copies that they take."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.program import Block
from hlprims.engine.views import View
from hlprims.graph.ir import Graph, Node, Value
from hlprims.graph.kinds.kernels import Broadcast
from hlprims.graph.kinds.memory import Concat, Slice, Transpose
from hlprims.graph.layouts import Layouts, Order
from hlprims.graph.lowering.steps import Place, Steps
from hlprims.problems import dims, guards

MAX_NESTING = 16
"""The concatenations, one within another, that a value is written straight into."""


class Places:
    def __init__(
        self, graph: Graph, steps: Steps, inputs: Sequence[Place], wanted: Sequence[Order | None]
    ) -> None:
        self.graph, self.steps, self.readers = graph, steps, graph.readers()
        self._wanted = dict(zip(graph.outputs, wanted, strict=True))
        self.layouts = Layouts(self.readers, self._wanted)
        self.done: set[Value | None] = set()
        self._places = dict(zip(graph.inputs, inputs, strict=True))
        self._copies: dict[tuple[Value, tuple[int, ...]], Place] = {}
        self._starts: dict[Value, dict[Value, int]] = {}
        self._owners: dict[Block, Value | None] = {}
        """For a kernel's own block: its result, or None once something else lies in it too."""

    def of(self, value: Value) -> Place:
        if value not in self._places:
            assert value.data is not None
            self._places[value] = self.steps.constant(np.array(value.data, order="C", copy=None))
        return self._places[value]

    def settle(self, value: Value, place: Place, is_owner: bool = False) -> None:
        self._places[value], self._owners[place.block] = place, value if is_owner else None

    def is_last_use(self, value: Value, place: Place, reader: Value) -> bool:
        """Whether nothing needs a value's block after this reader."""
        is_alone = self._owners.get(place.block) is value
        return is_alone and all(r is reader or r in self.done for r in self.readers[value])

    def is_spare(self, block: Block, reader: Value) -> bool:
        """Like `is_last_use`, for a block in which any number of views and copies may lie."""
        copies = ((value, place) for (value, _), place in self._copies.items())
        held = {value for value, place in (*self._places.items(), *copies) if place.block is block}
        is_ours = block.is_in_arena and held.isdisjoint(self.graph.inputs)
        return is_ours and all(r is reader or r in self.done for v in held for r in self.readers[v])

    def alias(self, value: Value, node: Node) -> None:
        place = self.of(node.inputs[0])
        if isinstance(op := node.op, Transpose):
            view: View | None = place.view.transposed(op.axes)
        elif isinstance(op, Slice):
            view = place.view.sliced(op.axis, *guards.simplified((op.start, op.count, op.step)))
        elif value.shape == place.view.shape:
            view = place.view
        elif not (view := place.view.reshaped(value.shape)):
            place = self.dense(node.inputs[0], node)
            view = place.view.reshaped(value.shape)
        assert view
        self.settle(value, Place(place.block, view))

    def concat(self, value: Value, node: Node, axis: int) -> None:
        if value not in self._places:
            sources = [self.of(part).view for part in node.inputs if part.data is None]
            self.settle(value, self.home(value, self.layouts.choose(value, sources) or ()))
        for part, start in zip(node.inputs, _starts(node, axis), strict=False):
            target = self._part(value, axis, start, part)
            place = (
                self.of(part) if part.data is None else self.steps.constant(_unrepeated(part.data))
            )
            is_there = place.block is target.block and place.view.offset == target.view.offset
            if not (is_there and place.view.lies_like(target.view)):
                self.steps.copy(place, target, node)

    def home(self, value: Value, order: Order, depth: int = 0) -> Place:
        """Return where to compute a value: straight into a concatenation, if one lies alike."""
        own = Place.new(View.dense(value.shape, value.dtype, order))
        joined = next((r for r in self.readers[value] if r and isinstance(r.op, Concat)), None)
        if (
            not (joined and joined.node and isinstance(op := joined.op, Concat))
            or depth > MAX_NESTING
        ):
            return own
        if max(map(dims.stage, joined.shape)) > max(map(dims.stage, value.shape)):
            return own  # A later step may tell where it lies.
        if joined not in self._places and isinstance(value.op, Broadcast):
            return own  # A pad's fill must not settle the layout of what it pads.
        if joined not in self._places:  # The caller settles its layout, or else the first part.
            self.settle(joined, self.home(joined, self._wanted.get(joined) or order, depth + 1))
        if joined not in self._starts:
            self._starts[joined] = dict(
                zip(joined.node.inputs, _starts(joined.node, op.axis), strict=False)
            )
        part = self._part(joined, op.axis, self._starts[joined][value], value)
        return part if part.view.order == own.view.order else own

    def is_own(self, place: Place) -> bool:
        """Whether a home is a new block."""
        return place.block not in self._owners

    def arranged(self, value: Value, order: Order, reader: Node) -> Place:
        """Return the value with its axes in this order, but perhaps with gaps."""
        wanted = View.dense(value.shape, value.dtype, order)
        is_alike = self.of(value).view.order == wanted.order
        return self.of(value) if is_alike else self.copied(value, Place.new(wanted), reader)

    def dense(self, value: Value, reader: Node | None) -> Place:
        """Return the value in C order, with no gaps."""
        wanted = Place.new(View.dense(value.shape, value.dtype))
        return (
            self.of(value) if self.of(value).view.is_dense() else self.copied(value, wanted, reader)
        )

    def copied(self, value: Value, target: Place, reader: Node | None) -> Place:
        """An earlier copy that lies like `target` serves instead."""
        if (key := (value, target.view.strides)) not in self._copies:
            self._copies[key] = target
            self.steps.copy(self.of(value), target, reader)
        return self._copies[key]

    def _part(self, joined: Value, axis: int, start: int, part: Value) -> Place:
        block, view = self._places[joined]
        return Place(block, view.sliced(axis, start, part.shape[axis]))


def _starts(concat: Node, axis: int) -> list[int]:
    return list(itertools.accumulate((part.shape[axis] for part in concat.inputs), initial=0))


def _unrepeated(data: NDArray[Any]) -> NDArray[Any]:
    """Return a constant without the axes along which it only repeats, such as a pad's fill."""
    return np.array(data[tuple(slice(None if step else 1) for step in data.strides)], order="C")
