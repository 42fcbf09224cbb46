"""A model as a graph of ATen operations that overwrite nothing, for any batch size."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

aten = torch.ops.aten

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_PER_IMAGE = (
    *("conv1d", "conv2d", "conv3d", "conv_transpose", "batch_norm", "group_norm", "interpolate"),
    *("max_pool", "avg_pool", "adaptive_avg_pool"),
)
"""How the names start of operations that treat each image alone."""
_ALLOCATING = (*_PER_IMAGE, "linear", "layer_norm", "hardswish")
"""Those, beside the pointwise ones, that never return a view."""


class Capture:
    """The graph that `model` runs for arguments like these, which are flattened as a pytree."""

    def __init__(self, model: nn.Module, leaves: Sequence[Any], structure: Any) -> None:
        flat = _Flat(model, leaves, structure)
        # Copies, since one tensor in two places would be captured as one input.
        tensors = tuple(leaf.detach().clone() for leaf in leaves if isinstance(leaf, Tensor))
        exported = _export(flat, tensors)
        self.module = _simplified(exported)
        if any(map(_overwrites, self.module.graph.nodes)):
            # This is general but takes seconds. It leaves only final copies into inputs and state.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self.module = _simplified(exported.run_decompositions({}))
        self.nodes: list[Node] = list(self.module.graph.nodes)
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self.state = {node.args[0] for node in self.nodes if _overwrites(node)}
        self.result_structure = flat.result_structure()

    def holds_for(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the model would do the same at these batch sizes as it did at the example's."""
        pairs = [
            (node.meta["val"].shape[0], tensor.shape[0])
            for node, tensor in zip(self.inputs, tensors, strict=True)
            if tensor.ndim
        ]
        free = [pair for pair in pairs if not is_fixed(pair[0])]
        if any(example(traced) != size for traced, size in pairs if is_fixed(traced)):
            return False
        if not free:
            return True
        symbols, sizes = zip(*free, strict=True)
        return bool(symbols[0].node.shape_env.evaluate_guards_for_args(symbols, sizes))

    def attribute(self, node: Node) -> Any:
        return operator.attrgetter(node.target)(self.module)

    def constant(self, argument: Any) -> Any:
        """Work out an argument that `is_constant`."""
        if not isinstance(argument, Node):
            return argument
        if argument.op == "get_attr":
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
            pure = node.op == "get_attr" or (node.op == "call_function" and not node.is_impure())
            if pure and node not in self.state and found.issuperset(node.all_input_nodes):
                found.add(node)
        return found


def name_of(node: Node) -> str:
    """Return an ATen operation's name without its overload, and "" for any other node."""
    return node.target._opname if getattr(node.target, "namespace", "") == "aten" else ""


def arguments(node: Node) -> dict[str, Any]:
    """Return all of an ATen operation's arguments by name. The first is always "input"."""
    formals = node.target._schema.arguments
    names = ["input", *(formal.name for formal in formals[1:])]
    defaults = {name: formal.default_value for name, formal in zip(names, formals, strict=True)}
    return {**defaults, **dict(zip(names, node.args, strict=False)), **node.kwargs}


def traced_order(node: Any) -> tuple[int, ...] | None:
    """Return the layout that a value had in the model, if it is a dense tensor."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    strides = [example(stride) for stride in value.stride()]
    return tuple(sorted(range(value.ndim), key=lambda axis: -strides[axis]))


def is_fixed(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def example(size: Any) -> int:
    """Return what a size was while capturing. `int(size)` would pin it there for good."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


class _Flat(nn.Module):
    """Takes only the tensors among the arguments, and returns a flat tuple."""

    def __init__(self, model: nn.Module, leaves: Sequence[Any], structure: Any) -> None:
        super().__init__()
        self.model = model
        # Export restores a module's attributes when it is done, but not a closure's variables.
        seen: list[Any] = []

        def call(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
            rest = iter(tensors)
            filled = [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            with _AnyBatch():
                results, result_structure = pytree.tree_flatten(model(*args, **kwargs))
            seen.append(result_structure)
            return tuple(results)

        self._call = call
        self.result_structure: Callable[[], Any] = lambda: seen[-1]

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        return self._call(tensors)


class _AnyBatch(torch.overrides.TorchFunctionMode):
    """PyTorch looks at the batch size to choose some results' layouts. That binds nobody here."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with contextlib.ExitStack() as stack:
            if getattr(function, "__name__", "").startswith(_PER_IMAGE) and args:
                batch = args[0].shape[0]
                if isinstance(batch, torch.SymInt):
                    stack.enter_context(batch.node.shape_env.suppress_guards())
            return function(*args, **(kwargs or {}))


def _export(flat: _Flat, tensors: tuple[Tensor, ...]) -> Any:
    batches = tuple({0: torch.export.Dim.AUTO} if tensor.ndim else None for tensor in tensors)
    # Without this setting, an example with a batch of one would fix the batch at one.
    with contextlib.suppress(Exception), shape_config.patch(backed_size_oblivious=True):
        return torch.export.export(flat, (tensors,), dynamic_shapes=(batches,), strict=False)
    try:
        # Some models work only at these very sizes, such as one that broadcasts a batch of one.
        return torch.export.export(flat, (tensors,), strict=False)
    except Exception as error:  # the model's own code may raise anything
        cause = str(error).strip().partition("\n")[0]
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise ValueError(
            f"torch.export cannot capture the model for inputs of shape {shapes}: {cause}\n"
            "If the model itself takes these inputs, use torch.compile(model, backend='hlprims'), "
            "which captures it in pieces"
        ) from error


def _simplified(exported: Any) -> Any:
    """Drop idle dropouts, and give in-place operations their own result where none can tell."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        module = exported.module(check_guards=False)
    for node in list(module.graph.nodes):
        name = name_of(node)
        if name.removesuffix("_") in _DROPOUTS and not arguments(node)["train"]:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
        elif node.target is aten.mean.dim and not arguments(node)["keepdim"]:
            _keep_axes(node)
        elif name.endswith("_") and _is_private(node.args[0]):
            twin = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
            same_type = all(
                getattr(other.meta.get("val"), "dtype", None) == node.meta["val"].dtype
                for other in node.all_input_nodes
            )
            if twin and same_type and (_is_pointwise(twin) or name == "hardswish_"):
                node.target = twin
    return module


def _keep_axes(mean: Node) -> None:
    """Split a mean over both axes of maps into global pooling and a squeeze."""
    given, value = arguments(mean), mean.meta["val"]
    if value.ndim != 2 or sorted(axis % 4 for axis in given["dim"] or ()) != [2, 3]:
        return
    with mean.graph.inserting_before(mean):
        pooled = mean.graph.call_function(
            aten.mean.dim, (given["input"], [2, 3], True), {"dtype": given["dtype"]}
        )
    pooled.meta = mean.meta | {"val": value[:, :, None, None]}
    mean.target, mean.args, mean.kwargs = aten.squeeze.dims, (pooled, [2, 3]), {}


def _is_private(node: Any) -> bool:
    """Whether a value has memory of its own, which only one operation sees."""
    if not (isinstance(node, Node) and name_of(node) and len(node.users) == 1):
        return False
    allocates = name_of(node).startswith(_ALLOCATING) or _is_pointwise(node.target)
    return allocates and not node.target._schema.returns[0].alias_info


def _is_pointwise(operation: Any) -> bool:
    return torch.Tag.pointwise in operation.tags


def _overwrites(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        bodies = (n for n in node.all_input_nodes if n.op == "get_attr")
        graphs = (operator.attrgetter(n.target)(node.graph.owning_module) for n in bodies)
        return any(_overwrites(n) for g in graphs if hasattr(g, "graph") for n in g.graph.nodes)
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)
