"""The back end that `torch.compile(model, backend="hlprims")` finds by its entry point.

Dynamo passes the weights as arguments, and reuses one graph for all modules of a class. So each
set of weights gets its own optimised module, which packs them again when one of them changes.
"""

import copy
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from hlprims.graph import algorithms
from hlprims.torch import caches, hooks, tensors
from hlprims.torch.capture import CaptureError
from hlprims.torch.inference import TO_TRAIN, Optimized, dtype_name, without_gradient


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and has no effect here."""
    algorithm, frozen, dtype = _settings(**options or {})
    _refuse_training(graph)
    inputs = graph.graph.find_nodes(op="placeholder")
    fixed = [i for i, value in enumerate(examples) if _is_weight(value)]
    sizes = _sizes(inputs, fixed)
    numbers = [i for i, node in enumerate(inputs) if _is_wrapped_number(node)]
    free = [i for i in range(len(inputs)) if i not in fixed and i not in sizes]
    counts = {i for i in free if isinstance(inputs[i].meta.get("example_value"), torch.SymInt)}
    is_dynamic = any(axis for _, axis in sizes.values())
    modules: dict[tuple[int, ...], tuple[Optimized | None, list[int]]] = {}

    def run(*arguments: Any) -> Any:
        # Dynamo has put the hooks for all modules in the graph, and a call would run them again.
        if hooks.global_hooks() or not tensors.are_memory(*arguments):
            return graph.forward(*arguments)
        weights = [arguments[i] for i in fixed]
        key, addresses = tuple(map(id, weights)), [weight.data_ptr() for weight in weights]
        if key not in modules:
            for weight in weights:
                weakref.finalize(weight, modules.pop, key, None)
        module, known = modules.get(key, (None, None))
        if known != addresses:
            bound = _Bound(
                graph, dict(zip(fixed, weights, strict=True)), free, sizes, numbers, counts
            )
            module = Optimized(
                bound, algorithm, frozen, dtype, is_dynamic, follows_autocast=True, is_guarded=True
            )
            modules[key] = module, addresses
        if module is None:
            return graph(*arguments)
        given = [arguments[i].item() if i in numbers else arguments[i] for i in free]
        given = [caches.counted(x) if i in counts else x for i, x in zip(free, given, strict=True)]
        sources = weights + [value for value in given if isinstance(value, Tensor)]
        try:
            return without_gradient(lambda: module(*given), sources)
        except CaptureError as error:
            cause = str(error).partition("\n")[0]
            warnings.warn(f"hlprims leaves a graph to PyTorch: {cause}", stacklevel=1)
            modules[key] = None, addresses
            return graph(*arguments)

    return run


def _settings(
    algorithm: str = "auto", freeze: bool = False, dtype: Any = None, **others: Any
) -> tuple[str, bool, str]:
    if "calibration" in others:
        raise ValueError("the back end takes no calibration, but hlprims.torch.optimize does")
    if others:
        warnings.warn(
            f"hlprims ignores the options {', '.join(others)}; "
            "its own are algorithm, dtype and freeze",
            stacklevel=1,
        )
    if not isinstance(freeze, bool):
        raise TypeError(f"freeze must be True or False, not {freeze!r}")
    return algorithms.checked(algorithm), freeze, dtype_name(dtype)


def _enter_autocast(*settings: Any) -> Any:
    return torch.autocast(*settings).__enter__()


def _exit_autocast(region: Any) -> None:
    region.__exit__(None, None, None)


_AUTOCAST = {torch.amp._enter_autocast: _enter_autocast, torch.amp._exit_autocast: _exit_autocast}
"""Export would record Dynamo's own calls without obeying them, and trace the wrong types."""


class _Bound(nn.Module):
    """Dynamo's graph, with the weights as its own and each size read off its tensor."""

    def __init__(
        self,
        graph: fx.GraphModule,
        weights: dict[int, Tensor],
        free: Sequence[int],
        sizes: dict[int, tuple[int, int]],
        numbers: Sequence[int],
        counts: Collection[int],
    ) -> None:
        super().__init__()
        nodes = copy.deepcopy(graph.graph)
        inputs = nodes.find_nodes(op="placeholder")
        for position in numbers:
            for item in list(inputs[position].users):
                item.replace_all_uses_with(inputs[position])
                nodes.erase_node(item)
        for node in nodes.nodes:
            node.target = _AUTOCAST.get(node.target, node.target)
        self.pieces = fx.GraphModule(graph, nodes)
        self.fixed, self.free, self.sizes = list(weights), list(free), dict(sizes)
        self.counts = tuple(counts)
        for position, weight in weights.items():
            self.register_buffer(f"weight{position}", weight.detach())

    def forward(self, *given: Any) -> Any:
        values = dict(zip(self.free, given, strict=True))
        values |= {i: values[i].shape[0] for i in self.counts if isinstance(values[i], Tensor)}
        values |= {position: getattr(self, f"weight{position}") for position in self.fixed}
        values |= {i: values[tensor].shape[axis] for i, (tensor, axis) in self.sizes.items()}
        return self.pieces(*(values[i] for i in range(len(values))))


def _is_weight(value: Any) -> bool:
    """Dynamo marks a module's buffers as static inputs."""
    return isinstance(value, nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _is_wrapped_number(node: fx.Node) -> bool:
    """With dynamic=True, Dynamo passes a float such as a norm's eps inside a tensor."""
    is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped and all(user.target == "item" for user in node.users)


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
