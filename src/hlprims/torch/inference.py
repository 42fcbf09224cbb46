"""`optimize`, and the module that it returns."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import hlprims as hp
from hlprims.torch import algorithms, report, state, tensors, weights
from hlprims.torch.capture import Capture, distinct
from hlprims.torch.program import Program
from hlprims.torch.threads import torch_threads

MAX_PROGRAMS = 16
"""How many kinds of input, such as sizes of image, a model stays ready for."""
TO_TRAIN = "to train on hlprims, use hlprims.torch.convert(model)"

_capturing = threading.RLock()
"""PyTorch traces by patching its own classes, so only one thread may."""


def optimize(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    algorithm: str = "auto",
) -> "Optimized":
    """Return a module that computes what `model` does, for inference, on hlprims' kernels.

    `args` and `kwargs` are an example of a call. The model is copied, so it is left as it is and
    later changes to it have no effect. Other batch sizes use the same kernels; other sizes of map
    are compiled when they are first seen. `algorithm` is that of the convolutions.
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
    with torch.inference_mode(False):
        optimized = Optimized(state.copied(model).requires_grad_(False), algorithm)
    optimized._prepare(*_flattened(args, dict(kwargs or {})))
    return optimized


@dataclass(eq=False)
class _Variant:
    """A program, and the kind of arguments that it was captured for."""

    kind: Hashable
    program: Program
    folded: weights.Copies


class Optimized(nn.Module):
    """A model that is ready for inference. Make one with `optimize`.

    It has no parameters and no gradient. It may be called from many threads, and can be pickled.
    """

    # A capture in another thread replaces the inherited one for a while.
    __call__ = nn.Module.__call__

    def __init__(self, model: nn.Module, algorithm: str = "auto", frozen: bool = True) -> None:
        super().__init__()
        self.training = False
        self._models = (model,)  # in a tuple, so that nothing takes its weights for ours
        self._algorithm, self._frozen = algorithms.checked(algorithm), frozen
        self._variants: list[_Variant] = []
        self._place_for = functools.lru_cache(1024)(lambda _: list[_Variant]())
        self._plans: weakref.WeakValueDictionary[Hashable, hp.Plan] = weakref.WeakValueDictionary()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._forward)(args, kwargs)
        return self._forward(args, kwargs)

    def report(self, *args: Any, **kwargs: Any) -> str:
        """Return a table of what is mapped and what is not. Given a call's arguments, time it."""
        if not (args or kwargs):
            return "\n\n".join(report.table(variant.program) for variant in self._variants)
        program, inputs = self._prepare(*_flattened(args, kwargs))
        runs: list[list[float]] = [[] for _ in range(5)]
        for seconds in runs:
            _run(program, inputs, seconds)
        return report.table(program, [min(times) for times in zip(*runs, strict=True)])

    def train(self, mode: bool = True) -> Self:
        """Do nothing: as the frozen part of a model in training, it stays as it is."""
        return self

    def extra_repr(self) -> str:
        return report.summary(self._variants[0].program) if self._variants else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimized, (*self._models, self._algorithm)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = _flattened(args, kwargs)
        if not tensors.are_memory(*leaves):
            with _capturing:
                return self._models[0](*args, **kwargs)
        program, inputs = self._prepare(leaves, structure)
        results = without_gradient(lambda: _run(program, inputs), inputs)
        return pytree.tree_unflatten(results, program.capture.result_structure)

    def _prepare(self, leaves: Sequence[Any], structure: Any) -> tuple[Program, list[Tensor]]:
        inputs = distinct(leaves)
        places = {id(tensor): place for place, tensor in enumerate(inputs)}
        kind = (structure, *[(_kind(leaf), places.get(id(leaf))) for leaf in leaves])
        key = (kind, *[(tensor.shape, tensor.storage_offset()) for tensor in inputs])
        known = self._place_for(key)
        if known and known[0].folded.are_current():
            return known[0].program, inputs
        with _capturing, torch.inference_mode(False), torch.no_grad(), _no_autocast():
            alike = (v for v in self._variants if v.kind == kind)
            variant = next((v for v in alike if v.program.capture.holds_for(inputs)), None)
            if variant is None:
                structure = structure or pytree.tree_structure((tuple(leaves), {}))
                variant = _Variant(kind, *self._built(Capture(self._models[0], leaves, structure)))
                if len(self._variants) == MAX_PROGRAMS:
                    del self._variants[1]  # the first is the example's
                    self._place_for.cache_clear()
                self._variants.append(variant)
            elif not variant.folded.are_current():
                variant.program, variant.folded = self._built(variant.program.capture)
            known[:] = [variant]
            return variant.program, inputs

    def _built(self, capture: Capture) -> tuple[Program, weights.Copies]:
        program = Program(capture, self._algorithm, self._plans)
        watched = () if self._frozen else map(capture.attribute, capture.folded)
        return program, weights.Copies(watched)


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Any]:
    """Return the leaves of a call, and its structure unless it is just some tensors."""
    if not kwargs and all(isinstance(arg, Tensor) for arg in args):
        return args, None
    leaves, structure = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
    return leaves, structure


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
        return leaf.dtype, leaf.device, leaf.shape[1:], leaf.stride(), leaf.is_neg(), leaf.is_conj()
    if leaf is None or isinstance(leaf, int | float | str | torch.dtype | torch.device):
        return repr(leaf)
    raise TypeError(
        "arguments must be tensors, numbers, strings or None, or lists, tuples and dicts of them, "
        f"not {type(leaf).__name__}"
    )
