"""A capture, for one size of each input, as a list of steps: our segments and PyTorch's operations.

A result that stays within a segment lies in the arena. One that PyTorch sees has new memory, since
a view of it may leave.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from hlprims.engine import memory, program
from hlprims.graph import report
from hlprims.graph.executable import Executable, Resources, compile_kernels
from hlprims.graph.ir import Graph, UnsupportedError, Value
from hlprims.graph.layouts import Order
from hlprims.graph.lowering import Jobs, lower
from hlprims.graph.report import Row
from hlprims.graph.simplify import simplify
from hlprims.torch import tensors
from hlprims.torch.boundary import Boundary
from hlprims.torch.capture import Capture
from hlprims.torch.nodes import example, module_of, name_of, traced_order
from hlprims.torch.partition import Partition, Segment
from hlprims.torch.translation import Sizes, Translation

Values = dict[Node, Any]


class Settings(NamedTuple):
    dtype: str
    algorithm: str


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

    def __call__(self, values: Values, seconds: list[float] | None) -> None:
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


class _Kernels(NamedTuple):
    """A segment."""

    ready: Executable
    reads: Sequence[Node]
    results: Sequence[Node]

    @property
    def rows(self) -> list[Row]:
        return list(map(report.row_of, self.ready.layers))

    def __call__(self, values: Values, seconds: list[float] | None) -> None:
        ready = self.ready
        given = [
            memory.conformed(
                tensors.array_of(tensors.arranged(values[node], tuple(port.order))), port
            )
            for node, port in zip(self.reads, ready.inputs, strict=True)
        ]
        made = [
            tensors.empty_as(port.shape, tuple(port.order), port.dtype) for port in ready.outputs
        ]
        times = None if seconds is None else np.zeros(len(ready.layers))
        if ready(given, list(map(tensors.array_of, made)), times) is None:
            raise RuntimeError("the runtime declined arrays that had been checked")
        values.update(zip(self.results, made, strict=True))
        if seconds is not None and times is not None:
            seconds += times.tolist()


class Program:
    def __init__(
        self,
        capture: Capture,
        shapes: Sequence[Sequence[int]],
        settings: Settings,
        resources: Resources,
        jobs: Jobs,
    ) -> None:
        self.capture, self.shapes, sizes = capture, shapes, Sizes(capture, shapes)
        partition = Partition(sizes)
        boundary = Boundary(capture, partition.mapped, partition.parts)
        orders: dict[Node, Order] = {}
        lowered: dict[Segment, tuple[program.Program, list[Node]]] = {}
        for part in partition.parts:
            if isinstance(part, Node):
                orders |= boundary.likely_order(part, orders)
                continue
            translation = Translation(sizes, partition.views)
            for node in part.nodes:
                translation.add(node)
            outputs, reads = list(map(translation.read, part.results)), list(translation.inputs)
            graph = simplify(Graph(list(translation.inputs.values()), outputs), *settings)
            given = [orders.get(node) or traced_order(node) or () for node in reads]
            made = lower(graph, jobs, given, list(map(boundary.order, part.results)))
            orders |= {
                node: tuple(port.tensor.order)
                for node, port in zip(part.results, made.outputs, strict=True)
            }
            lowered[part] = made, reads
        compile_kernels(made for made, _ in lowered.values())

        *parts, self._output = partition.parts
        self.steps = [
            _Operation(part, capture, boundary, partition.reasons.get(part, ""))
            if isinstance(part, Node)
            else _Kernels(Executable(lowered[part][0], resources), lowered[part][1], part.results)
            for part in parts
        ]
        self._last_reads, needed = [], set(self._output.all_input_nodes)
        for step in reversed(self.steps):
            self._last_reads.append(set(step.reads) - needed)
            needed.update(step.reads)
        self._last_reads.reverse()
        self._attributes = {
            node: capture.attribute(node) for node in needed if node.op == "get_attr"
        }

    def __call__(self, inputs: Sequence[Tensor], seconds: list[float] | None = None) -> list[Any]:
        """Return the flat results. The time of each of `rows` is appended to any `seconds`."""
        values = self._attributes | dict(zip(self.capture.inputs, inputs, strict=True))
        for step, last_reads in zip(self.steps, self._last_reads, strict=True):
            step(values, seconds)
            for node in last_reads:
                del values[node]
        return list(map_arg(self._output.args[0], values.__getitem__))

    def rows(self) -> list[Row]:
        return [row for step in self.steps for row in step.rows]

    def summary(self) -> str:
        layers = [
            layer
            for step in self.steps
            if isinstance(step, _Kernels)
            for layer in step.ready.layers
        ]
        mapped = sum(
            origin.operation not in ("copy", "cast")
            for layer in layers
            if layer.recipe
            for origin in layer.origins
        )
        left = len(self.rows()) - len(layers)
        return f"{mapped} operations in {len(layers)} kernels, {left} left to PyTorch"


def whole_graph(capture: Capture, shapes: Sequence[Sequence[int]]) -> Graph:
    """Return the model as one graph, or say which operations stand in the way."""
    sizes = Sizes(capture, shapes)
    partition = Partition(sizes)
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
