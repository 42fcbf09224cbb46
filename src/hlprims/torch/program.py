"""A captured graph as a list of steps: plans on arrays, and PyTorch's operations on tensors.

A result that only other layers read lies in a workspace, whose buffers are reused within a call
and from one call to the next. One that PyTorch sees has new memory, since a view of it may leave.
"""

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.fx import Node, map_arg

import hlprims as hp
from hlprims.torch import aliases, tensors
from hlprims.torch.boundary import Boundary
from hlprims.torch.capture import Capture
from hlprims.torch.layers import Layer, find_layers
from hlprims.torch.nodes import traced_order
from hlprims.torch.tensors import Order

Array = NDArray[Any]
Values = dict[Hashable, Any]
"""A node's tensor under the node, and its array under a tuple that starts with the node."""

MAX_VIEWS = 10_000


class Workspace:
    """The buffers of one call at a time. They grow to fit the largest batch."""

    def __init__(self) -> None:
        self.buffers: dict[int, Array] = {}
        self.known: dict[Hashable, Any] = {}
        """Views of the buffers, and calls on those views."""

    def view(self, kernel: "_Kernel", leading: tuple[int, ...]) -> Array:
        view: Array | None = self.known.get((kernel, leading))
        if view is not None:
            return view
        assert kernel.buffer is not None
        shape = leading + kernel.trailing
        size = math.prod(shape)
        if kernel.buffer not in self.buffers or self.buffers[kernel.buffer].size < size:
            # PyTorch starts its memory on a cache line, and NumPy does not.
            memory = torch.empty(size, dtype=torch.float32, device="cpu")
            self.buffers[kernel.buffer] = tensors.array_of(memory)
            self.known.clear()
        elif len(self.known) > MAX_VIEWS:
            self.known.clear()
        stored = self.buffers[kernel.buffer][:size].reshape([shape[axis] for axis in kernel.order])
        view = self.known[kernel, leading] = stored.transpose(tensors.inverse(kernel.order))
        return view


@dataclass(eq=False)
class Step:
    run: Callable[[Values, Workspace], Any]
    result: Hashable
    reads: Sequence[Hashable]
    nodes: Sequence[Node] = ()
    note: str = ""
    last_reads: list[Hashable] = field(default_factory=list)

    @property
    def mapped(self) -> bool:
        return isinstance(self.run, _Kernel)


class _Kernel:
    """Runs a layer's plan. If its result has no buffer, it leaves the tensor under itself."""

    def __init__(self, layer: Layer, plan: hp.Plan) -> None:
        self.plan, self.order = plan, layer.order
        self.reads: list[Hashable] = []
        self.lead = len(layer.shape) - 1 if layer.is_linear else 1
        self.trailing = layer.shape[self.lead :]
        self.buffer: int | None = None

    def __call__(self, values: Values, workspace: Workspace) -> Array:
        arrays = [*map(values.__getitem__, self.reads)]
        leading = arrays[0].shape[: self.lead]
        if self.buffer is None:
            tensor = torch.empty_permuted(
                leading + self.trailing, self.order, dtype=torch.float32, device="cpu"
            )
            values[self], out = tensor, tensors.array_of(tensor)
        else:
            out = workspace.view(self, leading)
        if self.lead == 1:
            self.plan(*arrays, out=out)
        else:
            rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
            self.plan(*rows, out=out.reshape(-1, *self.trailing))
        return out


class _Stretch:
    """Runs consecutive kernels that read and write only the workspace.

    Their arrays are the same from call to call, so they are looked up once. That matters, since
    the interpreter runs from a cold cache after every kernel.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        made = {step.result for step in steps}
        self.reads = [*dict.fromkeys(r for step in steps for r in step.reads if r not in made)]

    def __call__(self, values: Values, workspace: Workspace) -> Array:
        key = (self, *[id(values[read]) for read in self.reads])
        if known := workspace.known.get(key):
            calls, results = known
            for plan, arrays, out in calls:
                plan(*arrays, out=out)
        else:
            calls, results = [], {}
            for step in self.steps:
                assert isinstance(step.run, _Kernel)
                out = values[step.result] = results[step.result] = step.run(values, workspace)
                calls.append((step.run.plan, [values[read] for read in step.reads], out))
            workspace.known[key] = calls, results
        values.update(results)
        last: Array = out
        return last


class Program:
    """Runs a capture. `plans` holds those of earlier programs, and gains the new ones."""

    def __init__(
        self, capture: Capture, algorithm: str, plans: MutableMapping[Hashable, hp.Plan]
    ) -> None:
        self.capture = capture
        layers, reasons = find_layers(capture, algorithm)
        kernels = dict(zip(layers, map(_Kernel, layers, _planned(layers, plans)), strict=True))
        self.steps = _live(_steps(capture, kernels, reasons))
        _assign_buffers(self.steps)
        self._joined = list(_joined(self.steps))
        needed = {read for step in self.steps for read in step.reads}
        self._attributes = {
            node: capture.attribute(node)
            for node in capture.nodes
            if node.op == "get_attr" and node in needed
        }
        self._idle: list[Workspace] = []

    def __call__(self, inputs: Sequence[Tensor], seconds: list[float] | None = None) -> Any:
        """Return the flat results. Each step's time is appended to `seconds`, if it is given."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        values: Values = self._attributes | dict(zip(self.capture.inputs, inputs, strict=True))
        for step in self._joined if seconds is None else self.steps:
            start = 0 if seconds is None else time.perf_counter()
            values[step.result] = step.run(values, workspace)
            for key in step.last_reads:
                del values[key]
            if seconds is not None:
                seconds.append(time.perf_counter() - start)
        self._idle.append(workspace)
        return values[self.steps[-1].result]


def _planned(layers: Sequence[Layer], plans: MutableMapping[Hashable, hp.Plan]) -> list[hp.Plan]:
    keys = [layer.identity() for layer in layers]
    found = {key: plan for key in keys if (plan := plans.get(key))}
    missing = {key: layer for key, layer in zip(keys, layers, strict=True) if key not in found}
    console = Console(stderr=True)
    made = track(
        hp.plan_all(layer.call() for layer in missing.values()),
        "Compiling layers",
        len(missing),
        console=console,
        transient=True,
        disable=not (missing and (console.is_terminal or console.is_jupyter)),
    )
    found.update(zip(missing, made, strict=True))
    plans.update(found)
    return [found[key] for key in keys]


def _steps(
    capture: Capture, kernels: dict[Layer, _Kernel], reasons: dict[Node, str]
) -> Iterable[Step]:
    """Yield the steps, and conversions both ways whether or not anything reads them."""
    ends = {layer.nodes[-1]: layer for layer in kernels}
    within = {node for layer in kernels for node in layer.nodes}
    boundary = Boundary(capture, within)
    arrays: set[Hashable] = set()
    for node in capture.nodes:
        order = traced_order(node) if node in boundary.restored else None
        if layer := ends.get(node):
            kernel = kernels[layer]
            for read in layer.reads:
                # What may have been overwritten is converted afresh for each layer.
                key = (*read, node) if read[0] in capture.volatile else read
                kernel.reads.append(key)
                if key not in arrays:
                    arrays.add(key)
                    yield Step(functools.partial(_to_array, *read), key, read[:1])
            result = (node, layer.order)
            arrays.add(result)
            yield Step(kernel, result, kernel.reads, layer.nodes)
            yield Step(functools.partial(_to_tensor, kernel, order), node, [result])
        elif node.op == "output":
            yield Step(functools.partial(_results, node), node, node.all_input_nodes)
        elif node.op == "call_function" and node not in within:
            run = functools.partial(_operation, boundary.function(node), node, order)
            yield Step(run, node, node.all_input_nodes, [node], reasons.get(node, ""))


def _live(steps: Iterable[Step]) -> list[Step]:
    """Keep the steps that matter, and note where each value is read for the last time."""
    kept: list[Step] = []
    needed: set[Hashable] = set()
    for step in reversed(list(steps)):
        if not kept or step.result in needed or any(map(_has_effects, step.nodes)):
            step.last_reads = [key for key in dict.fromkeys(step.reads) if key not in needed]
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _has_effects(node: Node) -> bool:
    return bool(node.is_impure() or aliases.overwritten(node))


def _assign_buffers(steps: Sequence[Step]) -> None:
    """Give each result the buffer that was freed last, which is the likeliest to be in cache."""
    leaving = {read for step in steps if not step.mapped for read in step.reads}
    held: dict[Hashable, int] = {}
    free: list[int] = []
    count = 0
    for step in steps:
        if not isinstance(kernel := step.run, _Kernel):
            continue
        dying = [key for key in step.last_reads if key in held]
        if step.result not in leaving:
            # A residual that nothing else needs is summed in place.
            reads = collections.Counter(step.reads)
            if residuals := [key for key in dying if key != step.reads[0] and reads[key] == 1]:
                dying.remove(residuals[0])
                free.append(held.pop(residuals[0]))
            elif not free:
                free.append(count)
                count += 1
            kernel.buffer = held[step.result] = free.pop()
        free += map(held.pop, dying)


def _joined(steps: Sequence[Step]) -> Iterable[Step]:
    """Yield the steps, with each stretch as one."""
    kernels = {step.result: step.run for step in steps if isinstance(step.run, _Kernel)}
    inside = {key for key, k in kernels.items() if k.buffer is not None and k.lead == 1}
    for closed, group in itertools.groupby(steps, lambda s: inside >= {s.result, *s.reads}):
        if closed:
            stretch = _Stretch(list(group))
            yield Step(stretch, stretch.steps[-1].result, stretch.reads)
        else:
            yield from group


def _operation(
    function: Callable[..., Any], node: Node, order: Order | None, values: Values, _: Workspace
) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    result = function(*args, **kwargs)
    if order is None:
        return result
    result = tensors.restrided(result, order)
    # In our layout a reshape may be a view, where the model's was a copy.
    is_view = isinstance(args[0], Tensor) and torch._C._is_alias_of(result, args[0])
    return result.clone() if is_view else result


def _to_array(node: Node, order: Order, values: Values, _: Workspace) -> Array:
    return tensors.array_of(tensors.arranged(values[node], order))


def _to_tensor(kernel: _Kernel, order: Order | None, values: Values, _: Workspace) -> Tensor:
    tensor = values.pop(kernel)
    return tensor if order is None else tensors.restrided(tensor, order)


def _results(node: Node, values: Values, _: Workspace) -> Any:
    return list(map_arg(node.args[0], values.__getitem__))
