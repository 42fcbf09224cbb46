"""State that a model keeps in Python, which a graph cannot hold.

Many models write to an attribute and never read it back, or cache a table there. So a change alone
is no reason to refuse one: it must also show in the results, or never settle.
"""

import collections
import contextlib
import copy
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hlprims.torch import hooks
from hlprims.torch.places import PLAIN, is_same

PROBES = 8
"""The calls in which a result that depends on history or on chance has to show it."""

_LIBRARIES = ("torch", "logging", "threading")
"""Their objects keep books that no result depends on."""
_RANDOM = "the random generator of Python or NumPy"


class Snapshot:
    """The attributes of a model, through its modules, containers and plain objects."""

    def __init__(self, model: nn.Module) -> None:
        self._containers = [(path, c, copy.copy(c)) for path, c in _containers(model, "", set())]
        self._random = _random_state()

    def changes(self) -> dict[str, Any]:
        """Return what has been replaced since, by name, with its present value."""
        changes: dict[str, Any] = {_RANDOM: object()} if _random_state() != self._random else {}
        for path, now, before in self._containers:
            changes |= _changes(path, now, before)
        return changes

    def restore(self) -> None:
        for path, now, before in self._containers:
            if _changes(path, now, before):
                now.clear()
                (now.update if isinstance(now, dict | set) else now.extend)(before)


@contextlib.contextmanager
def plain_tensors_kept(model: nn.Module) -> Iterator[None]:
    """Tracing fakes only parameters and buffers, and may really write to any other tensor."""
    held = (item for path, c in _containers(model, "", set()) for _, item in _entries(path, c))
    faked = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    pairs = [(t, t.clone()) for t in held if isinstance(t, Tensor) and id(t) not in faked]
    try:
        yield
    finally:
        for tensor, before in pairs:
            if tensor.layout == torch.strided and not torch.equal(tensor, before):
                tensor.copy_(before)


@contextlib.contextmanager
def buffers_in_place(model: nn.Module) -> Iterator[list[Any]]:
    """Export drops an assignment to a buffer, so that becomes a copy. Yield a list for results."""
    slots = [(m._buffers, name, old) for m in model.modules() for name, old in m._buffers.items()]
    yield (results := list[Any]())
    assigned = [
        (buffers, name, old, new.clone())
        for buffers, name, old in slots
        if old is not None and (new := buffers.get(name)) is not old and _are_alike(old, new)
    ]
    if assigned:
        results[:] = pytree.tree_map_only(Tensor, torch.clone, results)  # One may be the old value.
    for buffers, name, old, new in assigned:
        buffers[name] = old
        old.copy_(new)


def refuse_history(
    model: nn.Module,
    call: Callable[[nn.Module, Sequence[Tensor]], Any],
    inputs: Sequence[Tensor],
    changed: Sequence[str],
) -> None:
    """Raise if the attributes that a call `changed` bear on a later call."""

    def run(module: nn.Module, shift: int) -> Any:
        # Buffers are part of the graph, so their history is followed anyway.
        buffers = dict(module.named_buffers())
        for name, original in model.named_buffers():
            if name not in changed and name in buffers and buffers[name].shape == original.shape:
                buffers[name].copy_(original)
        shifted = [x * (1 + shift) + shift if x.is_floating_point() else x.clone() for x in inputs]
        with torch.random.fork_rng(devices=[]):
            results = pytree.tree_leaves(call(module, shifted))
        return [result.clone() for result in results if isinstance(result, Tensor)]

    expected, used = run(copied(model, share_parameters=True), 0), copied(model, True)
    run(used, 1)
    settled = Snapshot(used)
    for _ in range(PROBES):
        try:
            torch.testing.assert_close(run(used, 0), expected, equal_nan=True)
        except AssertionError:
            break
    else:
        changed = [name for name, value in settled.changes().items() if isinstance(value, PLAIN)]
    if changed:
        raise refusal(changed)


def refusal(names: Sequence[str]) -> ValueError:
    return ValueError(
        f"the model or a hook keeps state between calls in {', '.join(names[:5])}, which a "
        f"captured graph would freeze. Hold a tensor as a buffer (register_buffer), or "
        f"{hooks.TO_FOLLOW}"
    )


def copied(model: nn.Module, share_parameters: bool = False) -> nn.Module:
    return copy_with_parts(model, {id(p): p for p in model.parameters() if share_parameters})[0]


def copy_with_parts(model: nn.Module, memo: dict[int, Any]) -> tuple[nn.Module, set[int]]:
    """Return a copy and the ids of its parts. The user's hooks are shared, as functions are."""
    # deepcopy refuses a tensor with a history, such as the weight that weight_norm leaves behind.
    memo |= {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    tables = [table for _, table in hooks.tables(model)]
    memo |= {id(table): collections.OrderedDict() for table in tables}
    made = copy.deepcopy(model, memo)
    for table in tables:
        for key, hook in table.items():
            is_shared = hooks.is_foreign(hook, memo)
            memo[id(table)][key] = hook if is_shared else copy.deepcopy(hook, memo)
    return made, set(map(id, memo.values()))


def _containers(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield each mutable container that can be reached. An object's path ends in a dot."""
    if isinstance(value, (*PLAIN, Tensor, type, types.ModuleType)) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        for name, child in value.named_children():
            yield from _containers(child, f"{path}.{name}".lstrip("."), seen)
        for slots in (value._parameters, value._buffers):
            yield from _containers(slots, f"{path}.", seen)
        seen.add(id(value._modules))
    elif callable(value) or type(value).__module__.partition(".")[0] in _LIBRARIES:
        return
    if not isinstance(value, dict | list | set | tuple | collections.deque):
        value, path = getattr(value, "__dict__", ()), f"{path}."
    if not isinstance(value, tuple):
        yield path, value
    for name, item in _entries(path, value):
        yield from _containers(item, name, seen)


def _changes(path: str, now: Any, before: Any) -> dict[str, Any]:
    old, is_resized = dict(_entries(path, before)), len(now) != len(before)
    changes = {k: v for k, v in _entries(path, now) if k not in old or not is_same(v, old[k])}
    return changes | {path: len(now)} if is_resized and not path.endswith(".") else changes


def _entries(path: str, container: Any) -> list[tuple[str, Any]]:
    if path.endswith("."):
        return [(f"{path}{name}".lstrip("."), item) for name, item in dict(container).items()]
    if isinstance(container, set):
        return []
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(f"{path}[{key!r}]", item) for key, item in items]


def _are_alike(old: Tensor, new: Tensor | None) -> bool:
    return new is not None and (new.shape, new.dtype) == (old.shape, old.dtype)


def _random_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
