"""From a simplified graph to a program.

Each value gets a place: a NumPy view that says how it lies in a block, and whose memory is never
touched. A primitive is asked about those views, and whatever it cannot take as it lies is copied.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import arrays, memory, quantized
from hlprims.engine.arrays import Constant
from hlprims.engine.recipe import Recipe
from hlprims.engine.requests import Request, recipe_of
from hlprims.generators.job import Job
from hlprims.graph import calls, layouts
from hlprims.graph.ir import VIEWS, Graph, Node, Origin, Value
from hlprims.graph.jobs import Jobs
from hlprims.graph.layouts import Layouts, Order
from hlprims.graph.program import Block, Operand, Port, Program, Step
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native

MAX_NESTING = 16
"""The concatenations, one within another, that a value is written straight into."""


class Place(NamedTuple):
    block: Block
    whole: NDArray[Any]
    view: NDArray[Any]

    @classmethod
    def new(cls, array: NDArray[Any], **kind: Any) -> "Place":
        start, end = np.lib.array_utils.byte_bounds(array)
        return cls(Block(end - start, **kind), array, array)

    @property
    def is_dense(self) -> bool:
        return self.view.transpose(layouts.order_of(self.view)).flags.c_contiguous

    def part(self, index: tuple[slice, ...]) -> "Place":
        return self._replace(view=self.view[index])

    def operand(self, tensor: Tensor) -> Operand:
        return Operand(self.block, _native.address(self.view) - _native.address(self.whole), tensor)


def lower(
    graph: Graph,
    jobs: Jobs,
    inputs: Sequence[Order] | None = None,
    outputs: Sequence[Order | None] | None = None,
) -> Program:
    """Inputs and outputs are in C order, or in those given. One with None may lie as it comes."""
    inputs = [layouts.plain(v.ndim) for v in graph.inputs] if inputs is None else inputs
    outputs = [layouts.plain(v.ndim) for v in graph.outputs] if outputs is None else outputs
    return _Lowering(graph, jobs, inputs, outputs).program()


class _Lowering:
    def __init__(
        self, graph: Graph, jobs: Jobs, orders: Sequence[Order], wanted: Sequence[Order | None]
    ) -> None:
        self.graph, self.jobs, self.orders, self.wanted = graph, jobs, orders, wanted
        self.readers = graph.readers()
        self.layouts = Layouts(self.readers, dict(zip(graph.outputs, wanted, strict=True)))
        self.steps: list[Step] = []
        self.places: dict[Value, Place] = {}
        self.copies: dict[tuple[Value, tuple[int, ...]], Place] = {}
        self.constants: dict[Any, Place] = {}
        self.tenants: dict[Block, Value] = {}
        self.parts: dict[Value, dict[Value, tuple[slice, ...]]] = {}
        self.done: set[Value | None] = set()
        for slot, (value, order) in enumerate(zip(graph.inputs, self.orders, strict=True)):
            self.places[value] = Place.new(
                calls.unwritten(value.shape, value.dtype, order), slot=slot
            )

    def program(self) -> Program:
        others = dict.fromkeys(VIEWS, self._view) | {"concat": self._concat}
        for value in self.graph.values():
            node = value.node
            assert node
            try:
                others.get(node.op, self._kernel)(value, node)
            except (MemoryError, TypeError, ValueError) as error:
                layer = "".join(f"{name} {operation}: " for name, operation in node.origins[:1])
                raise ValueError(f"{layer}{error}") from None
            self.done.add(value)
        inputs = [
            Port(v.shape, v.dtype, o) for v, o in zip(self.graph.inputs, self.orders, strict=True)
        ]
        outputs = [self._output(v, slot) for slot, v in enumerate(self.graph.outputs, len(inputs))]
        return Program(inputs, outputs, self.steps)

    def _place(self, value: Value) -> Place:
        if value not in self.places:
            assert value.data is not None
            data = np.array(value.data, order="C", copy=None)
            self.places[value] = Place.new(data, data=data)
        return self.places[value]

    def _output(self, value: Value, slot: int) -> Port:
        """A result that fills a block of its own is computed right in the caller's array."""
        place = self._place(value)
        order = self.wanted[slot - len(self.orders)] or layouts.order_of(place.view)
        is_whole = (
            place.view.nbytes == place.block.nbytes
            and place.view.transpose(order).flags.c_contiguous
        )
        if is_whole and place.block.is_in_arena:
            place.block.slot = slot
        elif value.size:
            self._copy(
                place,
                Place.new(calls.unwritten(value.shape, value.dtype, order), slot=slot),
                value.node,
            )
        return Port(value.shape, value.dtype, order)

    def _view(self, value: Value, node: Node) -> None:
        place = self._place(node.inputs[0])
        if node.op == "transpose":
            view = place.view.transpose(node.options["axes"])
        elif node.op == "slice":
            view = place.view[node.options["index"]]
        elif not np.may_share_memory(view := place.view.reshape(value.shape), place.view):
            place = self._arranged(node.inputs[0], layouts.plain(place.view.ndim), node)
            view = place.view.reshape(value.shape)
        self._settle(value, place._replace(view=view))

    def _concat(self, value: Value, node: Node) -> None:
        if value not in self.places:
            sources = [self.places[part].view for part in node.inputs if part.data is None]
            self._settle(value, self._home(value, self.layouts.choose(value, sources) or ()))
        for part, index in zip(node.inputs, self._indices(node), strict=True):
            target = self.places[value].part(index)
            place = (
                self._place(part) if part.data is None else self._constant(_unrepeated(part.data))
            )
            if place.block is not target.block or not arrays.same_elements(place.view, target.view):
                self._copy(place, target, node)

    def _indices(self, concat: Node) -> list[tuple[slice, ...]]:
        """Return where each part lies in a concatenation."""
        axis = concat.options["axis"]
        ends = itertools.accumulate((part.shape[axis] for part in concat.inputs), initial=0)
        return [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(ends)]

    def _home(self, value: Value, order: Order, depth: int = 0) -> Place:
        """Return where to compute a value: straight into a concatenation, if one lies alike."""
        own = Place.new(calls.unwritten(value.shape, value.dtype, order))
        joined = next((r for r in self.readers[value] if r and r.op == "concat"), None)
        if not (joined and joined.node) or depth > MAX_NESTING:
            return own
        if joined not in self.places:  # The first part settles its layout.
            self._settle(joined, self._home(joined, order, depth + 1))
        if joined not in self.parts:
            self.parts[joined] = dict(
                zip(joined.node.inputs, self._indices(joined.node), strict=True)
            )
        part = self.places[joined].part(self.parts[joined][value])
        return part if layouts.order_of(part.view) == layouts.order_of(own.view) else own

    def _kernel(self, value: Value, node: Node) -> None:
        given = self._activations(node)
        passed = {v: calls.dressed(v, given[v].view if v in given else v.data) for v in node.reads}
        order = self.layouts.choose(
            value, [place.view for place in given.values()] or [np.empty(0)]
        )
        if order is None:
            order = tuple(
                recipe_of(calls.request(node, passed.__getitem__)).problem.outputs[0].order
            )
        home = self._home(value, order)
        request = calls.request(node, passed.__getitem__, home.view)
        recipe = self.jobs.loosened(recipe_of(request))
        problem, result = recipe.problem, recipe.problem.outputs[0]

        sources = {
            name: next(v for v in passed if passed[v] is a) for name, a in request.arrays.items()
        }
        places = self._constants(request, problem, [n for n, v in sources.items() if v in given])
        constants, pitches = [name for name in sources if name in places], {}
        for tensor in (tensor for tensor in problem.inputs if tensor.name not in places):
            source = sources[tensor.name]
            pitches[tensor.name] = pitch = self._pitch(given[source].view, tensor, node)
            places[tensor.name] = (
                self._copied(source, tensor, node) if pitch is None else given[source]
            )

        pitches[result.name] = pitch = self._pitch(home.view, result, node)
        out = Place.new(np.asarray(memory.allocator(result)())) if pitch is None else home
        for tensor in (tensor for tensor in problem.inputs if tensor.in_place):
            if self._can_overwrite(sources[tensor.name], value, places[tensor.name], out):
                out = places[tensor.name]
        places[result.name] = out

        job, compiled = self.jobs.job(
            recipe, constants, tuple((n, p) for n, p in pitches.items() if p)
        )
        self._call(job, compiled, places, recipe, node.origins)
        self._settle(value, out)

    def _activations(self, node: Node) -> dict[Value, Place]:
        """Return what a kernel reads beside constants, copied where it is worth a better layout."""
        given, x = (
            {read: self._place(read) for read in node.reads if read.data is None},
            node.inputs[0],
        )
        if x in given and node.op.startswith("conv") and x.shape[1] > layouts.FEW_CHANNELS:
            given[x] = self._arranged(x, layouts.channels_last(x.ndim), node)
        if node.op == "gemm" and self.jobs.sizes == "any":
            # A matrix's gaps are compiled in, and would change with the sizes.
            for read in (v for v in node.inputs if v in given and not given[v].is_dense):
                given[read] = self._copied(read, Tensor("", read.shape, dtype=read.dtype), node)
        return given

    def _constants(
        self, request: Request, problem: Problem, others: Collection[str]
    ) -> dict[str, Place]:
        """Return the places of a kernel's weights, and of its scales and zero points."""
        given = [a.array if isinstance(a, Constant) else a for a in request.arrays.values()]
        parts = quantized.taken_apart(quantized.arguments(problem), given)
        wanted = (tensor for tensor in problem.inputs if tensor.name not in others)
        return {t.name: self._constant(memory.conformed(parts[t.name], t)) for t in wanted}

    def _can_overwrite(self, residual: Value, result: Value, place: Place, out: Place) -> bool:
        """Whether a sum can take the place of its residual, since nothing needs that afterwards."""
        assert result.node
        is_whole = place.view is place.whole and out.view is out.whole and place.block.is_in_arena
        is_alike = (place.view.strides, place.view.dtype) == (out.view.strides, out.view.dtype)
        # The block's last tenant would be a view of the residual, if one had been made.
        is_alone = (
            self.tenants.get(place.block) is residual and result.node.reads.count(residual) == 1
        )
        readers = self.readers[residual]
        return (
            is_whole
            and is_alike
            and is_alone
            and all(r is result or r in self.done for r in readers)
        )

    def _settle(self, value: Value, place: Place) -> None:
        self.places[value], self.tenants[place.block] = place, value

    def _pitch(self, view: NDArray[Any], tensor: Tensor, node: Node) -> int | None:
        """Return the stride of a kernel's pixels, 0 if it needs none, or None if it cannot cope."""
        if memory.conforms(view, tensor):
            return 0
        if tensor.layout != "channels_last" or node.op not in layouts.ON_MAPS[:-1]:
            return None
        steps = [view.strides[a] for a in range(view.ndim) if a != 1 and view.shape[a] > 1]
        pitch = min(steps, default=0) // view.itemsize
        return (
            pitch
            if pitch > view.shape[1] and memory.conforms(view, tensor.with_pitch(pitch))
            else None
        )

    def _call(
        self,
        job: Job,
        compiled: Job,
        places: dict[str, Place],
        recipe: Recipe,
        origins: Sequence[Origin],
    ) -> None:
        operands = []
        for tensor in job.inputs + job.outputs:
            place = places[tensor.name]
            if packing := job.packings.get(tensor.name):
                (source,), (packed,) = packing.inputs, packing.outputs
                block = Block(packed.nbytes)
                step = Step(
                    packing,
                    compiled.packings[tensor.name],
                    [place.operand(source), Operand(block, 0, packed)],
                    origins=origins,
                )
                if place.block.data is None:
                    self.steps.append(step)
                else:
                    # With a block of its own there is no cycle, and the source is freed at once.
                    block = Block(packed.nbytes, packing=step)
                operands.append(Operand(block, 0, tensor))
            else:
                operands.append(place.operand(job.stored(tensor)))
        self.steps.append(Step(job, compiled, operands, recipe, origins))

    def _constant(self, array: Any) -> Place:
        key = (_native.address(array), array.shape, array.strides, array.dtype)
        if key not in self.constants:
            self.constants[key] = Place.new(array, data=array)
        return self.constants[key]

    def _arranged(self, value: Value, order: Order, reader: Node) -> Place:
        """Return the value with its axes in this order. For a reshape it must be dense too."""
        place, wanted = self._place(value), calls.unwritten(value.shape, value.dtype, order)
        if layouts.order_of(place.view) == layouts.order_of(wanted) and reader.op != "reshape":
            return place
        return self._copied(
            value, Tensor("", value.shape, memory.strided_layout_of(wanted), value.dtype), reader
        )

    def _copied(self, value: Value, tensor: Tensor, reader: Node) -> Place:
        array = np.asarray(memory.allocator(tensor)())
        if (value, array.strides) not in self.copies:
            self.copies[value, array.strides] = target = Place.new(array)
            self._copy(self._place(value), target, reader)
        return self.copies[value, array.strides]

    def _copy(self, source: Place, target: Place, reader: Node | None) -> None:
        request = calls.FUNCTIONS["copy"].gather(source.view, target.view.shape, out=target.view)
        recipe = self.jobs.loosened(recipe_of(request))
        tensors = recipe.problem.inputs + recipe.problem.outputs
        for view, tensor in zip((source.view, target.view), tensors, strict=True):
            if view.size and not memory.conforms(view, tensor):
                raise ValueError(f"no kernel copies shape {view.shape} at strides {view.strides}")
        origins = [
            origin._replace(operation="copy") for origin in (reader.origins[:1] if reader else ())
        ]
        self._call(*self.jobs.job(recipe, (), ()), {"x": source, "y": target}, recipe, origins)


def _unrepeated(data: NDArray[Any]) -> NDArray[Any]:
    """Return a constant without the axes along which it only repeats, such as a pad's fill."""
    return np.array(data[tuple(slice(None if step else 1) for step in data.strides)], order="C")
