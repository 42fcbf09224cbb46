"""Runs a model in eager PyTorch before it is traced, to learn what it does outside itself."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hlprims.torch import hooks, outside, state, tensors
from hlprims.torch.outside import Outside

Call = Callable[[nn.Module, Sequence[Tensor]], Any]


@contextlib.contextmanager
def rehearsed(model: nn.Module, call: Call, inputs: Sequence[Tensor]) -> Iterator[Outside]:
    """Yield what the model reads outside itself, and keep a trace from leaving anything there.

    The first call may fill a cache. If a second still writes, or gives another result, the model is
    refused and all is put back.
    """
    first, expected = _run(model, call, inputs)
    found, results = _run(model, call, inputs)
    try:
        if isinstance(results, hooks.HookError):
            raise results
        if names := list(found.changes()):
            raise state.refusal(names)
        if not isinstance(results, Exception) and not _agree(results, expected):
            unseen = [*found.streams, "a clock or a random generator"]
            raise state.refusal(list(first.changes()) or unseen)
    except ValueError:
        found.restore()
        first.restore()
        raise
    try:
        yield found
    finally:
        spoiled = Outside([p for p in found.watched if _is_traced([*p.changes().values()])])
        names = list(spoiled.changes())
        spoiled.restore()
    if isinstance(results, Exception):  # If the trace fails too, its error says more.
        raise results
    if names:
        raise state.refusal(names)


def _run(model: nn.Module, call: Call, inputs: Sequence[Tensor]) -> tuple[Outside, Any]:
    """Return what a copy of the model reaches, and its results or its error."""
    copy, own = state.copy_with_parts(model, {})
    given = [tensors.duplicate(tensor) for tensor in inputs]
    with (
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        tensors.left_to_pytorch(),
        outside.watching(copy, own) as found,
    ):
        hooks.refuse_observers(copy, own)
        try:
            results = pytree.tree_leaves(call(copy, given))
        except Exception as error:  # the model's own code may raise anything
            return found, error
    return found, [result for result in results if isinstance(result, (Tensor, int, float))]


def _agree(results: Any, expected: Any) -> bool:
    try:
        torch.testing.assert_close(results, expected, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def _is_traced(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_traced, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
