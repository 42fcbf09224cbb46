"""A capture, for all the sizes that keep some guards, as a list of steps.

Each is a segment of ours or an operation of PyTorch's. A result that stays within a segment lies in
the arena. One that PyTorch sees has new memory, since a view of it may leave.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from hlprims.engine import program
from hlprims.graph import report
from hlprims.graph.calibration import Observer
from hlprims.graph.executable import Executable, Resources, compile_kernels
from hlprims.graph.ir import Graph, UnsupportedError, Value
from hlprims.graph.layouts import Order, plain
from hlprims.graph.lowering import Jobs, lower
from hlprims.graph.report import Row
from hlprims.graph.scheduling import Layer
from hlprims.graph.simplify import Precision, simplify
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.guards import Guards
from hlprims.torch import tensors
from hlprims.torch.boundary import Boundary
from hlprims.torch.capture import Capture
from hlprims.torch.nodes import example, module_of, name_of, traced_order
from hlprims.torch.partition import Partition, Segment
from hlprims.torch.threads import serial_after_fork
from hlprims.torch.translation import Sizes, Translation

Values = dict[Node, Any]


class Settings(NamedTuple):
    dtype: Precision
    algorithm: str


class Sized(NamedTuple):
    """What the calls at one size have in common."""

    sizes: Sizes
    symbols: dict[str, int]
    values: Values
    """The attributes, and the tensors that follow only from those and the sizes."""
    shapes: dict[Node, tuple[int, ...]]
    """Of the segments' results."""


class _Operation:
    """One of PyTorch's."""

    def __init__(self, node: Node, capture: Capture, boundary: Boundary, reason: str) -> None:
        self.node, self.capture, self.reads = node, capture, node.all_input_nodes
        self.function: Callable[..., Any] = boundary.function(node)
        self.order = boundary.order(node)
        value, place = node.meta.get("val"), ": ".join(filter(None, ["PyTorch", reason]))
        shape = "x".join(str(example(size)) for size in getattr(value, "shape", ()))
        # Arithmetic on sizes is not worth a row.
        self.rows = [Row(module_of(node), name_of(node) or node.name, shape, place)] * isinstance(
            value, Tensor
        )

    def __call__(self, values: Values, _: Sized, seconds: list[float] | None) -> None:
        start = time.perf_counter()
        args, kwargs = map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        with self.capture.autocast(self.node):
            result = self.function(*args, **kwargs)
        if self.order is not None:
            result = tensors.restrided(result, self.order)
            # In our layout a reshape may be a view, where the model's was a copy.
            if isinstance(args[0], Tensor) and torch._C._is_alias_of(result, args[0]):
                result = result.clone()
        values[self.node] = result
        if seconds is not None and self.rows:
            seconds.append(time.perf_counter() - start)


class _Kernels:
    """A segment."""

    def __init__(
        self, ready: Executable, reads: Sequence[Node], results: Sequence[Node], dtype: Precision
    ) -> None:
        self.ready, self.reads = ready, reads
        self._observer = dtype if isinstance(dtype, Observer) else None
        self._orders = {n: tuple(t.order) for n, t in zip(reads, ready.inputs, strict=True)}
        pairs = zip(results, ready.outputs, strict=not self._observer)
        self._results = {node: (tuple(port.order), port.dtype) for node, port in pairs}

    def __call__(self, values: Values, sized: Sized, seconds: list[float] | None) -> None:
        arrays = (tensors.array_of(tensors.arranged(values[n], o)) for n, o in self._orders.items())
        given = [array if array.flags.aligned else array.copy("K") for array in arrays]
        made = {n: tensors.empty_as(sized.shapes[n], *form) for n, form in self._results.items()}
        times = None if seconds is None else np.zeros(len(self.ready.layers))
        outputs = list(map(tensors.array_of, made.values()))
        results = self.ready(given, None if self._observer else outputs, times, sized.sizes.free)
        if results is None:
            raise RuntimeError("the runtime declined arrays that had been checked")
        if self._observer:
            for output, result in zip(outputs, self._observer.record(results), strict=True):
                output[...] = result
        values.update(made)
        if seconds is not None and times is not None:
            seconds += times[list(self.ready.layers_with(sized.symbols))].tolist()


class Program:
    """It is planned for sizes like `free`. `jobs` is told whether one of them had to be pinned."""

    def __init__(
        self,
        capture: Capture,
        free: Sequence[int],
        settings: Settings,
        resources: Resources,
        jobs: Callable[[bool], Jobs],
    ) -> None:
        self.capture, self._dtype = capture, settings.dtype
        symbols = [dims.symbol(f"size{i}", n, 2, MAX_EXTENT) for i, n in enumerate(free)]
        # Axes that PyTorch has found equal share one of its symbols.
        shared = dict(zip((size.node.expr for size in capture.symbols), symbols, strict=True))
        sizes = Sizes(capture, [shared[size.node.expr] for size in capture.symbols])
        try:
            with Guards().recording() as asked:
                partition, boundary, lowered = _planned(sizes, settings, jobs)
        except (ArithmeticError, TypeError, ValueError):
            with Guards().recording() as asked:
                sizes = sizes.at(list(map(int, sizes.free)))
                partition, boundary, lowered = _planned(sizes, settings, jobs)
        compile_kernels(made for made, _ in lowered.values())

        *parts, self._output = partition.parts
        self.steps = [
            _Operation(part, capture, boundary, partition.reasons.get(part, ""))
            if isinstance(part, Node)
            else _Kernels(
                Executable(replace(lowered[part][0], symbols=symbols), resources),
                lowered[part][1],
                part.results,
                settings.dtype,
            )
            for part in parts
        ]
        self._last_reads, needed = [], set(self._output.all_input_nodes)
        for step in reversed(self.steps):
            self._last_reads.append(set(step.reads) - needed)
            needed.update(step.reads)
        self._last_reads.reverse()
        self._attributes = {n: capture.attribute(n) for n in needed if n.op == "get_attr"}
        self._varying = {n for _, reads in lowered.values() for n in reads if n in sizes.varying}
        self._results = [node for part in lowered for node in part.results]
        # An expression of sizes reads as Python, which works it out many times faster than `dims`.
        ends = (made.outputs[: len(part.results)] for part, (made, _) in lowered.items())
        shapes = [each.tensor.shape for outputs in ends for each in outputs]
        holds = " and ".join([*(f"{condition} >= 0" for condition in asked.conditions), "True"])
        self._shapes = compile(f"{shapes} if {holds} else None", "<sizes>", "eval")
        self.latest = Sized(sizes.at([-1]), {}, {}, {})

    def at(self, free: Sequence[int]) -> Sized | None:
        """Return None unless the guards hold at these sizes."""
        if (latest := self.latest).sizes.free == free:
            return latest
        symbols = {f"size{i}": size for i, size in enumerate(free)}
        if (shapes := eval(self._shapes, {}, symbols)) is None:
            return None
        sizes = latest.sizes.at(free)
        with planning():
            values = self._attributes | {n: sizes.value(n).contiguous() for n in self._varying}
        made = Sized(sizes, symbols, values, dict(zip(self._results, shapes, strict=True)))
        self.latest = made
        return made

    def __call__(
        self, sized: Sized, inputs: Sequence[Tensor], seconds: list[float] | None = None
    ) -> list[Any]:
        """Return the flat results. The time of each of `rows` is appended to any `seconds`."""
        values = sized.values | dict(zip(self.capture.inputs, inputs, strict=True))
        for step, last_reads in zip(self.steps, self._last_reads, strict=True):
            step(values, sized, seconds)
            for node in last_reads:
                del values[node]
        return list(map_arg(self._output.args[0], values.__getitem__))

    def rows(self) -> list[Row]:
        """Return them for the latest sizes."""
        return [
            row
            for step in self.steps
            for row in (
                step.rows if isinstance(step, _Operation) else report.rows_of(self._layers(step))
            )
        ]

    def layers(self, at_any_size: bool = False) -> list[Layer]:
        """Return those that run at the latest sizes, or all."""
        parts = [step for step in self.steps if isinstance(step, _Kernels)]
        return [k for s in parts for k in (s.ready.layers if at_any_size else self._layers(s))]

    def summary(self) -> str:
        layers = self.layers()
        mapped = sum(
            origin.operation not in ("copy", "cast")
            for layer in layers
            if layer.recipe
            for origin in layer.origins
        )
        left = sum(len(step.rows) for step in self.steps if isinstance(step, _Operation))
        remark = report.remark(layers, self._dtype)
        return f"{mapped} operations in {len(layers)} kernels, {left} left to PyTorch{remark}"

    def _layers(self, step: _Kernels) -> Iterable[Layer]:
        return step.ready.layers_with(self.latest.symbols).values()


@contextlib.contextmanager
def planning() -> Iterator[None]:
    """What PyTorch works out within this is the same whatever mode the caller is in."""
    no_autocast = torch.autocast("cpu", enabled=False)
    with serial_after_fork(), torch.inference_mode(False), torch.no_grad(), no_autocast:
        yield


def _planned(
    sizes: Sizes, settings: Settings, jobs: Callable[[bool], Jobs]
) -> tuple[Partition, Boundary, Mapping[Segment, tuple[program.Program, list[Node]]]]:
    partition = Partition(sizes)
    boundary = Boundary(sizes.capture, partition.mapped, partition.parts)
    orders: dict[Node, Order] = {}
    lowered, names = {}, set[str]()
    for part in partition.parts:
        if isinstance(part, Node):
            orders |= boundary.likely_order(part, orders)
            continue
        translation = Translation(sizes, partition.views)
        for node in part.nodes:
            translation.add(node)
        outputs, reads = list(map(translation.read, part.results)), translation.inputs
        graph = simplify(Graph(list(reads.values()), outputs), *settings)
        given = [
            plain(value.ndim) if n in sizes.known else orders.get(n) or traced_order(n) or ()
            for n, value in reads.items()
        ]
        observed = (plain(value.ndim) for value in graph.outputs[len(outputs) :])
        wanted = [*map(boundary.order, part.results), *observed]
        made = lower(graph, jobs(guards.current().has_pins), given, wanted, names=names)
        names.update(call.label.name for call in made.calls())
        pairs = zip(part.results, made.outputs, strict=False)
        orders |= {node: tuple(port.tensor.order) for node, port in pairs}
        lowered[part] = made, list(reads)
    return partition, boundary, lowered


def whole_graph(sizes: Sizes) -> Graph:
    """Return the model as one graph, or say which operations stand in the way."""
    with Guards().recording():
        capture, partition = sizes.capture, Partition(sizes)
    if left := [
        f"\n  {module_of(n)} {name_of(n) or n.name}: {partition.reasons[n]}"
        for n in partition.parts
        if n in partition.reasons
    ]:
        raise UnsupportedError(
            f"a bundle has no PyTorch, to which these are left:{''.join(left[:20])}"
        )
    translation = Translation(sizes)
    inputs = list(map(translation.read, capture.inputs))
    for node in capture.nodes:
        if node.op == "call_function" and node.users and node not in sizes.known:
            translation.add(node)
    outputs = list(map_arg(capture.nodes[-1].args[0], translation.read))
    if len(translation.inputs) > len(inputs) or not all(
        isinstance(each, Value) for each in outputs
    ):
        raise UnsupportedError("a bundle's model must return only tensors, and keep no state")
    return Graph(inputs, outputs)
