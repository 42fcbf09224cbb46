"""The back end that `torch.compile(model, backend="hlprims")` finds by its entry point.

Dynamo passes the weights as arguments, and reuses one graph for all modules of a class. So each
set of weights gets its own optimised module, which is made again when one of them changes.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from hlprims.torch.inference import TO_TRAIN, Optimized, without_gradient


def backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    _refuse_training(graph)
    inputs = graph.graph.find_nodes(op="placeholder")
    fixed = [i for i, value in enumerate(examples) if _is_weight(value)]
    sizes = _sizes(inputs, fixed)
    free = [i for i in range(len(inputs)) if i not in fixed and i not in sizes]
    modules: dict[tuple[int, ...], tuple[Optimized, list[Any]]] = {}

    def run(*arguments: Any) -> Any:
        weights = [arguments[i] for i in fixed]
        key, versions = tuple(map(id, weights)), _versions(weights)
        module, known = modules.get(key, (None, None))
        if module is None:
            for weight in weights:
                weakref.finalize(weight, modules.pop, key, None)
        if module is None or known != versions:
            module = Optimized(_Bound(graph, dict(zip(fixed, weights, strict=True)), free, sizes))
        given = [arguments[i] for i in free]
        sources = weights + [value for value in given if isinstance(value, Tensor)]
        results = without_gradient(lambda: module(*given), sources)
        # What the graph itself overwrites was not taken for a constant.
        stateful = any(program.capture.state for _, program in module._programs)
        modules[key] = module, _versions(weights) if stateful else versions
        return results

    return run


class _Bound(nn.Module):
    """Dynamo's graph, with the weights as its own and each size read off its tensor."""

    def __init__(
        self,
        graph: fx.GraphModule,
        weights: dict[int, Tensor],
        free: Sequence[int],
        sizes: dict[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.pieces = fx.GraphModule(graph, copy.deepcopy(graph.graph))
        self.fixed, self.free, self.sizes = list(weights), list(free), dict(sizes)
        for position, weight in weights.items():
            self.register_buffer(f"weight{position}", weight.detach())

    def forward(self, *given: Any) -> Any:
        values = dict(zip(self.free, given, strict=True))
        values |= {position: getattr(self, f"weight{position}") for position in self.fixed}
        values |= {i: values[tensor].shape[axis] for i, (tensor, axis) in self.sizes.items()}
        return self.pieces(*(values[i] for i in range(len(values))))


def _is_weight(value: Any) -> bool:
    """Dynamo marks a module's buffers as static inputs."""
    return isinstance(value, nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _sizes(inputs: Sequence[fx.Node], fixed: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Find the arguments that only repeat the length of an axis, each with its tensor and axis."""
    values = [node.meta.get("example_value") for node in inputs]
    axes = {
        str(size): (position, axis)
        for position, value in enumerate(values)
        if isinstance(value, Tensor) and position not in fixed
        for axis, size in enumerate(value.shape)
    }
    return {
        position: axes[str(value)]
        for position, value in enumerate(values)
        if isinstance(value, torch.SymInt) and str(value) in axes
    }


def _versions(weights: Sequence[Tensor]) -> list[Any]:
    return [(w.data_ptr(), w.is_inference() or w._version) for w in weights]


def _refuse_training(graph: fx.GraphModule) -> None:
    """The graph does not say which mode its modules were in, but dropout and batch norm do."""
    for node in graph.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name == "batch_norm" or "dropout" in name:
            named = node.normalized_arguments(graph, normalize_to_only_use_kwargs=True)
            given = named.kwargs if named else {}
            if given.get("training") and given.get("running_mean", True) is not None:
                raise ValueError(
                    f"the model is in training mode: call model.eval() first, or, {TO_TRAIN}"
                )
