"""Hugging Face's caches, which are objects that a model changes, as tensors that go in and out.

`objects` lists the caches and their layers as they are met. Unflattening writes into those that
are listed already, so the caller's cache grows as it would in eager PyTorch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hlprims.torch.tensors import dense_order, is_special


def flatten(tree: Any, objects: list[Any]) -> tuple[list[Any], Any]:
    """Return the leaves and the structure of a pytree that may hold caches."""
    items, spec = pytree.tree_flatten(tree, is_leaf=_is_cache)
    if not any(map(_is_cache, items)):
        return items, (spec, None)
    leaves: list[Any] = []
    return leaves, (spec, [_form(item, leaves, objects) for item in items])


def unflatten(leaves: Sequence[Any], structure: Any, objects: list[Any]) -> Any:
    (spec, forms), rest = structure, iter(leaves)
    return spec.unflatten([_built(form, rest, objects) for form in forms] if forms else leaves)


def counted(count: int) -> Tensor | int:
    """Return a number as the length of an empty tensor, which a capture leaves free."""
    return torch.empty(count, 0, device="cpu") if count > 1 else count


def dense_tokens(leaf: Any) -> Any:
    """The strides of `ids[:, -1:]` grow with the text, and each would need a capture."""
    is_tokens = isinstance(leaf, Tensor) and leaf.dtype == torch.int64
    has_gaps = is_tokens and not is_special(leaf) and dense_order(leaf) is None
    return leaf.clone(memory_format=torch.contiguous_format) if has_gaps else leaf


def _is_cache(value: Any) -> bool:
    return any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__)


def _form(value: Any, leaves: list[Any], objects: list[Any], name: Any = None) -> tuple[Any, ...]:
    kind = type(value)
    if _is_cache(value):
        place = next((i for i, each in enumerate(objects) if each is value), len(objects))
        objects[place : place + 1] = [value]
        return "object", kind, place, _form(vars(value), leaves, objects)
    if kind is dict:
        return "dict", {key: _form(item, leaves, objects, key) for key, item in value.items()}
    if kind in (list, tuple):
        return "sequence", kind, [_form(item, leaves, objects) for item in value]
    if isinstance(value, type | torch.dtype | torch.device):
        return "constant", value
    is_count = name == "cumulative_length" and kind is int and value > 1
    leaves.append(counted(value) if is_count else value)
    return ("count" if is_count else "leaf",)


def _built(form: tuple[Any, ...], leaves: Iterator[Any], objects: list[Any]) -> Any:
    match form:
        case "object", kind, place, attributes:
            if place == len(objects):
                objects.append(object.__new__(kind))
            objects[place].__dict__ = _built(attributes, leaves, objects)
            return objects[place]
        case "dict", items:
            return {key: _built(item, leaves, objects) for key, item in items.items()}
        case "sequence", kind, items:
            return kind(_built(item, leaves, objects) for item in items)
        case "constant", value:
            return value
    return next(leaves).shape[0] if form == ("count",) else next(leaves)
