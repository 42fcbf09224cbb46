"""Forward hooks. A graph keeps what a hook does to the result, and loses whatever else it does."""

import functools
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.utils import _pytree as pytree

from hlprims.torch import outside

_GLOBAL = (registry._global_forward_pre_hooks, registry._global_forward_hooks)
TO_FOLLOW = "use torch.compile(model, backend='hlprims')"


class HookError(ValueError):
    """A hook would not run when its user expects it to."""


def tables(model: nn.Module) -> Iterator[tuple[str, dict[int, Any]]]:
    for name, module in model.named_modules(prefix="model"):
        yield name, module._forward_pre_hooks
        yield name, module._forward_hooks


def is_foreign(hook: Any, own: Collection[int]) -> bool:
    """Whether a hook is the user's and no part of the model, whose parts have the ids in `own`."""
    parts = list(_parts(hook))
    return not (outside.is_library(parts[0]) or any(id(part) in own for part in parts))


def global_hooks() -> list[Any]:
    return [hook for table in _GLOBAL for hook in table.values()]


def refuse_global() -> None:
    """They would run on the modules that wrap the model too."""
    for hook in global_hooks():
        raise HookError(
            f"the hook {_name(hook)} is registered for all modules, and an optimised model calls "
            f"none. Remove it, or {TO_FOLLOW}"
        )


def refuse_observers(model: nn.Module, own: Collection[int]) -> None:
    """Make the user's hooks raise if they do nothing to the result: they exist to record it."""
    for where, table in tables(model):
        for key, hook in table.items():
            if is_foreign(hook, own):
                table[key] = functools.partial(_call, hook, where)


def _call(hook: Any, where: str, module: nn.Module, *given: Any) -> Any:
    def stamp() -> list[int]:
        versions = [t._version for t in pytree.tree_leaves(given) if isinstance(t, Tensor)]
        return [*versions, id(vars(module).get("weight"))]  # as in weight norm and pruning

    before, result = stamp(), hook(module, *given)
    if result is None and stamp() == before:
        raise HookError(
            f"the hook {_name(hook)} on {where} only observes, and a captured graph would not "
            f"call it. Remove it and have the model return what you need, or {TO_FOLLOW}"
        )
    return result


def _parts(hook: Any) -> Iterator[Any]:
    """Yield the function, and then all that is bound to it."""
    if isinstance(hook, functools.partial):
        yield from (*_parts(hook.func), *hook.args, *hook.keywords.values())
    elif isinstance(hook, types.MethodType):
        yield from (hook.__func__, hook.__self__)
    else:
        yield hook


def _name(hook: Any) -> str:
    function = next(_parts(hook))
    return str(getattr(function, "__qualname__", type(function).__name__))
