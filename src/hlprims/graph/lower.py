"""From a simplified graph to a program.

Each value gets a place: a NumPy view that says how it lies in a block, and whose memory is never
touched. A primitive is asked about those views, and whatever it cannot take as it lies is copied.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import arrays, quantized
from hlprims.engine.arrays import Constant
from hlprims.engine.recipe import Recipe
from hlprims.engine.requests import recipe_of
from hlprims.generators.job import Job
from hlprims.graph import calls, layouts
from hlprims.graph.ir import VIEWS, Graph, Node, Origin, Value
from hlprims.graph.jobs import Jobs
from hlprims.graph.layouts import Layouts, Order
from hlprims.graph.program import Block, Operand, Port, Program, Step
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native


class Place(NamedTuple):
    block: Block
    whole: NDArray[Any]
    view: NDArray[Any]

    @classmethod
    def new(cls, array: NDArray[Any], **kind: Any) -> "Place":
        return cls(Block(array.nbytes, **kind), array, array)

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
        self.done: set[Value | None] = set()
        for slot, (value, order) in enumerate(zip(graph.inputs, self.orders, strict=True)):
            self.places[value] = Place.new(
                calls.unwritten(value.shape, value.dtype, order), slot=slot
            )

    def program(self) -> Program:
        for value in self.graph.values():
            node = value.node
            assert node
            try:
                (
                    self._view
                    if node.op in VIEWS
                    else self._concat
                    if node.op == "concat"
                    else self._kernel
                )(value, node)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    " ".join([*(" ".join(o) + ":" for o in node.origins[:1]), str(error)])
                ) from None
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
        self.places[value] = place._replace(view=view)

    def _concat(self, value: Value, node: Node) -> None:
        sources = [
            self.places[part].view
            for part in node.inputs
            if part in self.places and part.data is None
        ]
        for number, part in enumerate(node.inputs):
            target = self._part_of(value, number, self.layouts.choose(value, sources))
            place = (
                self._place(part) if part.data is None else self._constant(_unrepeated(part.data))
            )
            if place.block is not target.block or not arrays.same_elements(place.view, target.view):
                self._copy(place, target, node)

    def _part_of(self, joined: Value, number: int, order: Order | None) -> Place:
        """Return the place of a part of a concatenation. The first to ask settles the layout."""
        assert joined.node
        if joined not in self.places:
            self.places[joined] = self._home(joined, order or layouts.plain(joined.ndim))
        axis, parts, place = joined.node.options["axis"], joined.node.inputs, self.places[joined]
        start = sum(part.shape[axis] for part in parts[:number])
        part = slice(start, start + parts[number].shape[axis])
        return place._replace(view=place.view[(*[slice(None)] * axis, part)])

    def _home(self, value: Value, order: Order) -> Place:
        """Return where to compute a value: straight into a concatenation, if one lies alike."""
        own = Place.new(calls.unwritten(value.shape, value.dtype, order))
        for reader in self.readers[value]:
            if reader and reader.node and reader.op == "concat":
                part = self._part_of(reader, reader.node.inputs.index(value), order)
                return part if layouts.order_of(part.view) == layouts.order_of(own.view) else own
        return own

    def _kernel(self, value: Value, node: Node) -> None:
        given = {read: self._place(read) for read in node.reads if read.data is None}
        x = node.inputs[0]
        if (
            x in given
            and node.op in ("conv", "conv_transpose")
            and x.shape[1] > layouts.FEW_CHANNELS
        ):
            given[x] = self._arranged(x, layouts.channels_last(x.ndim), node)
        if node.op == "gemm" and self.jobs.sizes == "any":
            # A matrix's gaps are compiled in, and would change with the sizes.
            for read in (
                v
                for v in node.inputs
                if v in given
                and not given[v].view.transpose(layouts.order_of(given[v].view)).flags.c_contiguous
            ):
                given[read] = self._copied(read, Tensor("", read.shape, dtype=read.dtype), node)
        passed = {
            read: calls.dressed(read, given[read].view if read in given else read.data)
            for read in node.reads
        }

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

        named = {
            name: a.array if isinstance(a, Constant) else a for name, a in request.arrays.items()
        }
        parts = quantized.taken_apart(quantized.arguments(problem), list(named.values()))
        sources = {
            name: next(v for v in passed if passed[v] is a) for name, a in request.arrays.items()
        }
        places, pitches = {}, {}
        for tensor in problem.inputs:
            if (source := sources.get(tensor.name)) not in given:
                places[tensor.name] = self._constant(arrays.conformed(parts[tensor.name], tensor))
                continue
            assert source
            if (pitch := self._pitch(given[source].view, tensor, node)) is None:
                places[tensor.name] = self._copied(source, tensor, node)
            else:
                places[tensor.name], pitches[tensor.name] = given[source], pitch
        pitch = self._pitch(home.view, result, node)
        out = home if pitch is not None else Place.new(np.asarray(arrays.allocator(result)()))
        if out.view is out.whole:
            out = next(self._dying(value, problem.inputs, sources, places, out), out)
        places[result.name], pitches[result.name] = out, pitch or 0

        constants = [name for name in named if sources[name] not in given]
        job, compiled = self.jobs.job(recipe, constants, tuple(p for p in pitches.items() if p[1]))
        self._call(job, compiled, places, recipe, node.origins)
        self.places[value] = out

    def _dying(
        self,
        value: Value,
        tensors: Sequence[Tensor],
        sources: dict[str, Value],
        places: dict[str, Place],
        out: Place,
    ) -> Any:
        """Yield any residual that nothing needs after this, so that the sum can take its place."""
        for tensor in (tensor for tensor in tensors if tensor.in_place):
            place, source = places[tensor.name], sources[tensor.name]
            is_alone = sum(other.block is place.block for other in places.values()) == 1
            sharers = [v for v, other in self.places.items() if other.block is place.block]
            is_last = all(
                r is value or (r and r in self.done and r.op not in VIEWS)
                for v in sharers
                for r in self.readers[v]
            )
            is_alike = place.view is place.whole and place.view.strides == out.view.strides
            if (
                place.block.is_in_arena
                and is_alone
                and is_alike
                and is_last
                and sharers == [source]
            ):
                yield place

    def _pitch(self, view: NDArray[Any], tensor: Tensor, node: Node) -> int | None:
        """Return the stride of a kernel's pixels, 0 if it needs none, or None if it cannot cope."""
        if arrays.conforms(view, tensor):
            return 0
        if tensor.layout != "channels_last" or node.op not in layouts.ON_MAPS[:-1]:
            return None
        steps = [view.strides[a] for a in range(view.ndim) if a != 1 and view.shape[a] > 1]
        pitch = min(steps, default=0) // view.itemsize
        return (
            pitch
            if pitch > view.shape[1] and arrays.conforms(view, tensor.with_pitch(pitch))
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
                    block.packing = step
                operands.append(Operand(block, 0, tensor))
            else:
                operands.append(place.operand(job.stored(tensor)))
        self.steps.append(Step(job, compiled, operands, recipe, origins))

    def _constant(self, array: Any) -> Place:
        key = (_native.address(array), array.shape, array.strides, array.dtype)
        if key not in self.constants:
            size = Tensor("", array.shape, arrays.strided_layout_of(array), array.dtype.name).nbytes
            self.constants[key] = Place(Block(size, data=array), array, array)
        return self.constants[key]

    def _arranged(self, value: Value, order: Order, reader: Node) -> Place:
        """Return the value with its axes in this order. For a reshape it must be dense too."""
        place, wanted = self._place(value), calls.unwritten(value.shape, value.dtype, order)
        if layouts.order_of(place.view) == layouts.order_of(wanted) and reader.op != "reshape":
            return place
        return self._copied(
            value, Tensor("", value.shape, arrays.strided_layout_of(wanted), value.dtype), reader
        )

    def _copied(self, value: Value, tensor: Tensor, reader: Node) -> Place:
        array = np.asarray(arrays.allocator(tensor)())
        if (value, array.strides) not in self.copies:
            self.copies[value, array.strides] = target = Place.new(array)
            self._copy(self._place(value), target, reader)
        return self.copies[value, array.strides]

    def _copy(self, source: Place, target: Place, reader: Node | None) -> None:
        request = calls.FUNCTIONS["copy"].gather(source.view, target.view.shape, out=target.view)
        recipe = self.jobs.loosened(recipe_of(request))
        origins = [
            origin._replace(operation="copy") for origin in (reader.origins[:1] if reader else ())
        ]
        self._call(*self.jobs.job(recipe, (), ()), {"x": source, "y": target}, recipe, origins)


def _unrepeated(data: NDArray[Any]) -> NDArray[Any]:
    """Return a constant without the axes along which it only repeats, such as a pad's fill."""
    return np.array(data[tuple(slice(None if step else 1) for step in data.strides)], order="C")
