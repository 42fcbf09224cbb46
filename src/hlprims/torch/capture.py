"""A model as a graph of ATen operations, and the inputs for which that graph holds."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils import _pytree as pytree

from hlprims.torch import aliases, state
from hlprims.torch.nodes import arguments, aten, example, is_fixed, name_of
from hlprims.torch.tensors import span

_DROPOUTS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
)
_PER_IMAGE = (
    *("conv1d", "conv2d", "conv3d", "conv_transpose", "batch_norm", "group_norm", "interpolate"),
    *("max_pool", "avg_pool", "adaptive_avg_pool"),
)
"""How the names start of operations that treat each image alone."""


class CaptureError(ValueError):
    """torch.export could not trace the model."""


class Capture:
    """The graph that `model` runs for arguments like these, which are flattened as a pytree.

    Its inputs are the `distinct` tensors. Operations in place stay so, and must run in order.
    """

    def __init__(self, model: nn.Module, leaves: Sequence[Any], structure: Any) -> None:
        tensors, flat = distinct(leaves), _Flat(model, leaves, structure)
        with state.plain_tensors_kept(model):
            self.module = _simplified(_export(flat, tuple(map(_stand_in, tensors))))
        self.result_structure, changed = flat.findings()
        if changed:
            state.refuse_history(model, flat.call, tensors, changed)
        self.nodes: list[Node] = list(self.module.graph.nodes)
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self.volatile = aliases.volatile(self.nodes)
        self.folded: set[Node] = set()
        """The attributes whose values `constant` has read."""
        self._offsets = flat.reads_offsets() and [t.storage_offset() for t in tensors]

    def holds_for(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the model would do the same at these batch sizes as it did at the example's."""
        if self._offsets and self._offsets != [tensor.storage_offset() for tensor in tensors]:
            return False
        pairs = [
            (node.meta["val"].shape[0], tensor.shape[0])
            for node, tensor in zip(self.inputs, tensors, strict=True)
            if tensor.ndim
        ]
        if any(example(traced) != size for traced, size in pairs if is_fixed(traced)):
            return False
        if not (free := [pair for pair in pairs if not is_fixed(pair[0])]):
            return True
        # A size of 1 is squeezed and broadcast, so tracing takes a free size to be at least 2.
        symbols, sizes = zip(*free, strict=True)
        guards = symbols[0].node.shape_env
        return bool(min(sizes) > 1 and guards.evaluate_guards_for_args(symbols, sizes))

    def attribute(self, node: Node) -> Any:
        return operator.attrgetter(node.target)(self.module)

    def constant(self, argument: Any) -> Any:
        """Work out an argument that `is_constant`."""
        if not isinstance(argument, Node):
            return argument
        if argument.op == "get_attr":
            self.folded.add(argument)
            return self.attribute(argument)
        values = {node: self.constant(node) for node in argument.all_input_nodes}
        args, kwargs = torch.fx.map_arg((argument.args, argument.kwargs), values.__getitem__)
        return argument.target(*args, **kwargs)

    def is_constant(self, argument: Any) -> bool:
        """Whether an argument is the same at every call, as the weights and their functions are."""
        return not isinstance(argument, Node) or argument in self._constants

    @functools.cached_property
    def _constants(self) -> set[Node]:
        found: set[Node] = set()
        for node in self.nodes:
            # Another library's operator may read anything, such as a clock.
            is_known = node.op == "get_attr" or name_of(node) or node.target is operator.getitem
            is_pure = is_known and not node.is_impure() and node not in self.volatile
            if is_pure and found.issuperset(node.all_input_nodes):
                found.add(node)
        return found


def distinct(leaves: Sequence[Any]) -> list[Tensor]:
    """Return the tensors among the arguments. One that is passed twice counts once."""
    return [*{id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values()]


def _stand_in(tensor: Tensor) -> Tensor:
    """Return a tensor that lies like this one, and shares its memory with no other."""
    memory = tensor.new_empty(tensor.storage_offset() + span(tensor))
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


class _Flat(nn.Module):
    """Takes only the distinct tensors among the arguments, and returns a flat tuple."""

    def __init__(self, model: nn.Module, leaves: Sequence[Any], structure: Any) -> None:
        super().__init__()
        self.model = model
        places, mode = [id(tensor) for tensor in distinct(leaves)], _AsEager()
        # Export restores a module's attributes when it is done, but not a closure's variables.
        findings: list[tuple[Any, list[str]]] = []

        def call(module: nn.Module, tensors: Sequence[Tensor]) -> Any:
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = pytree.tree_unflatten([given.get(id(x), x) for x in leaves], structure)
            return module(*args, **kwargs)

        def trace(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
            before = state.Snapshot(model)
            try:
                with mode:
                    returned = state.with_buffers_in_place(model, lambda: call(model, tensors))
                results, result_structure = pytree.tree_flatten(returned)
                findings.append((result_structure, list(before.changes())))
            finally:
                before.restore()
            return tuple(results)

        self.call, self._trace = call, trace
        self.findings: Callable[[], tuple[Any, list[str]]] = lambda: findings[-1]
        """The structure of the results, and the attributes that the call changed."""
        self.reads_offsets: Callable[[], bool] = lambda: mode.reads_offsets

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        return self._trace(tensors)


class _AsEager(torch.overrides.TorchFunctionMode):
    """Keeps tracing from assuming more, or copying more, than eager PyTorch does."""

    reads_offsets = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        self.reads_offsets |= name == "storage_offset"
        if name.removesuffix("_") in _DROPOUTS:
            given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
            if not given.get("training", given.get("train")) or given["p"] == 0:
                return given["input"]  # Tracing would clone it.
        with contextlib.ExitStack() as stack:
            # PyTorch looks at the batch size to choose among its kernels, which binds nobody here.
            if name.startswith(_PER_IMAGE) and args and isinstance(args[0].shape[0], torch.SymInt):
                stack.enter_context(args[0].shape[0].node.shape_env.suppress_guards())
            return function(*args, **kwargs)


def _export(flat: _Flat, tensors: tuple[Tensor, ...]) -> Any:
    batches = tuple({0: torch.export.Dim.AUTO} if t.ndim and len(t) > 1 else None for t in tensors)
    if any(batches):
        with contextlib.suppress(Exception):
            return torch.export.export(flat, (tensors,), dynamic_shapes=(batches,), strict=False)
    try:
        # Some models can be traced only at these very sizes.
        return torch.export.export(flat, (tensors,), strict=False)
    except Exception as error:  # the model's own code may raise anything
        cause = str(error).strip().partition("\n")[0]
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise CaptureError(
            f"torch.export cannot capture the model for inputs of shape {shapes}: {cause}\n"
            "If the model itself takes these inputs, use torch.compile(model, backend='hlprims'), "
            "which captures it in pieces"
        ) from error


def _simplified(exported: Any) -> Any:
    """Drop what does nothing, and give in-place operations their own result where none can tell."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        module = exported.module(check_guards=False)
    for node in list(module.graph.nodes):
        name = name_of(node)
        is_idle = name.removesuffix("_") in _DROPOUTS and not arguments(node)["train"]
        if is_idle or name in ("detach_", "_assert_tensor_metadata"):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
        elif node.target is aten.mean.dim and not arguments(node)["keepdim"]:
            _keep_axes(node)
        else:
            aliases.make_out_of_place(node)
    return module


def _keep_axes(mean: Node) -> None:
    """Split a mean over both axes of feature maps into global pooling and a squeeze."""
    given, value = arguments(mean), mean.meta["val"]
    if value.ndim != 2 or sorted(axis % 4 for axis in given["dim"] or ()) != [2, 3]:
        return
    with mean.graph.inserting_before(mean):
        pooled = mean.graph.call_function(
            aten.mean.dim, (given["input"], [2, 3], True), {"dtype": given["dtype"]}
        )
    pooled.meta = mean.meta | {"val": value[:, :, None, None]}
    mean.target, mean.args, mean.kwargs = aten.squeeze.dims, (pooled, [2, 3]), {}
