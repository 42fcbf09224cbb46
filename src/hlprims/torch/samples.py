"""A sample for calibration, as the arguments of a call like the example."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hlprims.graph.samples import check_finite, positional
from hlprims.torch import tensors


def call_for(
    sample: Any, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """It has the example's tensors, by position or by name. Other arguments may be left out."""
    example: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    names = list(inspect.signature(model.forward).parameters)[: len(args)]
    if isinstance(sample, Mapping) and [isinstance(arg, Mapping) for arg in args] != [True]:
        given = {names.index(k) if k in names else k: value for k, value in sample.items()}
    else:
        count = max((i + 1 for i, arg in enumerate(args) if _tensors(arg)), default=0)
        given = dict(enumerate(positional(sample, count)))
    if unknown := [key for key in given if key not in example]:
        raise ValueError(f"it has {unknown[0]!r}, but the example has only {[*names, *kwargs]}")
    for key, wanted in example.items():
        name, found = f"argument {dict(enumerate(names)).get(key, key)!r}", given.get(key)
        if len(_tensors(found)) != len(_tensors(wanted)):
            what = type(found).__name__ if key in given else "missing"
            raise TypeError(f"{name} must have tensors as the example does, but is {what}")
        for tensor, like in zip(_tensors(found), _tensors(wanted), strict=True):
            _check(name, tensor, like)
    call: dict[Any, Any] = example | given
    return [call.pop(i) for i in range(len(args))], call


def _tensors(argument: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(argument) if isinstance(leaf, Tensor)]


def _check(name: str, tensor: Tensor, like: Tensor) -> None:
    if (tensor.dtype, tensor.device, tensor.layout) != (like.dtype, like.device, like.layout):
        raise TypeError(f"{name} is a {tensor.type()}, but the example is a {like.type()}")
    if tensor.ndim != like.ndim:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but the example has {tuple(like.shape)}"
        )
    if tensor.is_floating_point() or not tensor.numel():
        check_finite(name, tensors.array_of(tensor))
