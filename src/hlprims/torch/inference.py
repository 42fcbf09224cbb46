"""`optimize`, and the module that it returns."""

import copy
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import hlprims as hp
from hlprims.runtime.recent import Recent
from hlprims.torch import report
from hlprims.torch.capture import Capture
from hlprims.torch.program import Program
from hlprims.torch.threads import torch_threads

MAX_PROGRAMS = 16
"""How many kinds of input, such as sizes of image, a model stays ready for."""
TO_TRAIN = "to train on hlprims, use hlprims.torch.convert(model)"

_capturing = threading.RLock()
"""PyTorch traces by patching its own classes, so only one thread may."""


def optimize(
    model: nn.Module, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
) -> "Optimized":
    """Return a module that computes what `model` does, for inference, on hlprims' kernels.

    `args` and `kwargs` are an example of a call. The model is copied, so it is left as it is and
    later changes to it have no effect. Other batch sizes run at once; other sizes of map are
    compiled when they are first seen.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple such as (example,), not {type(args).__name__}")
    for name, module in model.named_modules():
        if module.training:
            raise ValueError(
                f"{f'model.{name}' if name else 'the model'} is in training mode: "
                f"call model.eval() first, or, {TO_TRAIN}"
            )
    # deepcopy refuses a tensor with a history, such as the weight that weight_norm leaves behind.
    derived = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.inference_mode(False):
        optimized = Optimized(copy.deepcopy(model, derived))
    optimized._prepare(args, dict(kwargs or {}))
    return optimized


class Optimized(nn.Module):
    """A model that is ready for inference. Make one with `optimize`.

    It has no parameters and no gradient. It may be called from many threads, and can be pickled.
    """

    # A capture in another thread replaces the inherited one for a while.
    __call__ = nn.Module.__call__

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training = False
        self._models = (model,)  # in a tuple, so that nothing takes its weights for ours
        self._programs: list[tuple[Hashable, Program]] = []
        self._known: Recent[Program] = Recent(1024)
        self._plans: weakref.WeakValueDictionary[Hashable, hp.Plan] = weakref.WeakValueDictionary()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        program, inputs = self._prepare(args, kwargs)
        results = without_gradient(lambda: _run(program, inputs), inputs)
        return pytree.tree_unflatten(results, program.capture.result_structure)

    def report(self, *args: Any, **kwargs: Any) -> str:
        """Return a table of what is mapped and what is not. Given a call's arguments, time it."""
        if not (args or kwargs):
            return "\n\n".join(report.table(program) for _, program in self._programs)
        program, inputs = self._prepare(args, kwargs)
        runs: list[list[float]] = [[] for _ in range(5)]
        for seconds in runs:
            _run(program, inputs, seconds)
        return report.table(program, [min(times) for times in zip(*runs, strict=True)])

    def train(self, mode: bool = True) -> Self:
        """Do nothing: as the frozen part of a model in training, it stays as it is."""
        return self

    def extra_repr(self) -> str:
        return report.summary(self._programs[0][1]) if self._programs else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimized, self._models

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Program, list[Tensor]]:
        if kwargs or not all(isinstance(arg, Tensor) for arg in args):
            leaves, structure = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
        else:
            leaves, structure = args, None
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        kind = (structure, *map(_kind, leaves))
        key = (kind, *[tensor.shape for tensor in inputs])
        if program := self._known.get(key):
            return program, inputs
        with _capturing:
            fitting = (p for k, p in self._programs if k == kind and p.capture.holds_for(inputs))
            program = next(fitting, None)
            if program is None:
                structure = structure or pytree.tree_structure((args, kwargs))
                with torch.inference_mode(False), torch.no_grad(), _no_autocast():
                    program = Program(Capture(self._models[0], leaves, structure), self._plans)
                if len(self._programs) == MAX_PROGRAMS:
                    del self._programs[1]  # the first is the example's
                    self._known.clear()
                self._programs.append((kind, program))
            return self._known.put(key, program), inputs


def without_gradient(run: Callable[[], Sequence[Any]], sources: Sequence[Tensor]) -> Sequence[Any]:
    """Return `run()`. If the results should have a gradient, asking for it gives an error."""
    if torch.is_grad_enabled() and (needing := [t for t in sources if t.requires_grad]):
        return list(_NoGradient.apply(run, *needing))
    return run()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, run: Callable[[], Sequence[Any]], *sources: Tensor) -> tuple[Any, ...]:
        # A view that comes out of here could not be changed in place.
        return tuple(r.detach() if isinstance(r, Tensor) else r for r in run())

    @staticmethod
    def backward(*_: Any) -> None:
        raise RuntimeError(f"a model that hlprims optimised has no gradient; {TO_TRAIN}")


def _run(program: Program, inputs: Sequence[Tensor], seconds: list[float] | None = None) -> Any:
    if torch.is_autocast_enabled("cpu"):
        with _no_autocast():
            return _run(program, inputs, seconds)
    with torch.no_grad(), torch_threads():
        return program(inputs, seconds)


def _no_autocast() -> Any:
    return torch.autocast("cpu", enabled=False)


def _kind(leaf: Any) -> Hashable:
    """Return all of an argument that a capture depends on, apart from the batch size."""
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.device, leaf.ndim, leaf.shape[1:]
    if leaf is None or isinstance(leaf, int | float | str | torch.dtype | torch.device):
        return repr(leaf)
    raise TypeError(
        "arguments must be tensors, numbers, strings or None, or lists, tuples and dicts of them, "
        f"not {type(leaf).__name__}"
    )
