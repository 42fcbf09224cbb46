"""State outside a model that its code can reach: globals, closures, defaults and classes.

A graph holds the values that these had when it was captured. To find them, the model runs in eager
PyTorch and each function is inspected as it starts, before it can write. That finds all that the
code names, which may be more than it reads.
"""

import collections
import contextlib
import contextvars
import dis
import functools
import gc
import io
import random
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hlprims.torch import places, tensors

_BOOKKEEPERS = {"torch", "numpy", "sympy", "hlprims", "logging", "threading"}
"""No result depends on what their objects keep, apart from tensors and `_MODELS`."""
_MODELS = (nn.Module, torch.distributions.Distribution)
_LIBRARIES = {"transformers", *_BOOKKEEPERS, *sys.stdlib_module_names} - {"os"}
"""Their globals and classes are not searched. Those of `os` are, since it has the environment."""
_WRAPPERS = (
    *(tuple, frozenset, functools.partial, property, staticmethod, classmethod),
    *(types.MethodType, types.BuiltinMethodType, types.MappingProxyType),
)
_STREAMS = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "asdict"}
"""With these, code can read an attribute that it does not name."""


@dataclass
class Outside:
    """What a call of a model could reach, with the values that it found there."""

    watched: list[places.Contents | places.Attributes] = field(default_factory=list)
    streams: list[str] = field(default_factory=list)
    """The names of iterators and random generators, whose state may be hidden."""

    def is_current(self) -> bool:
        return all(place.is_current() for place in self.watched)

    def changes(self) -> dict[str, Any]:
        return {name: new for place in self.watched for name, new in place.changes().items()}

    def restore(self) -> None:
        for place in self.watched:
            if not place.is_current():
                place.restore()


@contextlib.contextmanager
def watching(model: nn.Module, own: Collection[int]) -> Iterator[Outside]:
    """Find what the model reaches while this is open. `own` has the ids of the model's parts."""
    search, previous = _Search(own), sys.gettrace()
    search.visit([("model", model)])
    search.found.watched.append(places.Contents("the dtype", lambda: [torch.get_default_dtype()]))
    sys.settrace(search.on_call)
    try:
        yield search.found
    finally:
        sys.settrace(previous)


def is_library(value: Any) -> bool:
    """Whether a function, a class or an object's class comes from PyTorch, Python or their like."""
    return _package(getattr(value, "__module__", None)) in _LIBRARIES


class _Search:
    def __init__(self, own: Collection[int]) -> None:
        self.found, self._own = Outside(), own
        self._seen: dict[int, Any] = {}  # It holds the objects, so that no id is used again.
        self._started: dict[int, types.CodeType] = {}
        self._globals: dict[int, places.Attributes] = {}
        self._objects: list[places.Attributes] = []
        self._names = {"__wrapped__"}
        """Those of the attributes that any code so far could have asked an object for."""
        self._is_reflective = self._is_importing = False

    def on_call(self, frame: types.FrameType, *_: Any) -> Any:
        code = frame.f_code
        if self._is_importing or id(code) in self._started:
            return None
        if code.co_name == "_find_and_load":  # What a module does to set itself up is no state.
            self._is_importing, frame.f_trace_lines = True, False
            return self._on_import
        self._started[id(code)] = code
        names = {code.co_name, *code.co_names, *_strings(code.co_consts)} - self._names
        self._names |= names
        if _package(frame.f_globals.get("__name__")) not in _LIBRARIES:
            self._visit_globals(code, frame.f_globals)
            if not self._is_reflective and _REFLECTION.intersection(code.co_names):
                self._is_reflective, names = True, self._names
        for attributes in list(self._objects) if names else ():
            self.visit(self._named(attributes, names))
        return None

    def _on_import(self, _: types.FrameType, event: str, __: Any) -> Any:
        self._is_importing = event != "return"
        return self._on_import

    def _visit_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        if id(scope) not in self._globals:
            self._globals[id(scope)] = places.Attributes("", scope)
            self.found.watched.append(self._globals[id(scope)])
        steps = list(dis.get_instructions(code))
        names = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
        if "globals" in names:
            names |= {*_strings(code.co_consts), *_data(scope)}
        self.visit(self._globals[id(scope)].add(names).items())
        for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
            relative = f"{scope.get('__package__')}.{name}".rstrip(".")
            self.visit((n, sys.modules.get(n)) for n in (name, name.split(".")[0], relative))

    def visit(self, named: Iterable[tuple[str, Any]]) -> None:
        pending = collections.deque(named)
        while pending:
            path, value = pending.popleft()
            if type(value) not in places.PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._parts(path, value)

    def _named(self, attributes: places.Attributes, names: set[str]) -> list[tuple[str, Any]]:
        others = _data(places.namespace(attributes.owner)) if self._is_reflective else ()
        return [(attributes.path + k, v) for k, v in attributes.add({*names, *others}).items()]

    def _parts(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Watch the places in a value, unless it is the model's own, and yield what they hold."""
        kind, is_own = type(value), id(value) in self._own
        watched = [] if is_own else self.found.watched
        if issubclass(kind, Tensor):
            if not is_own and value.is_cpu and not tensors.is_special(value):
                watched.append(places.elements(path, value))
            return
        if issubclass(kind, np.ndarray):
            watched += [] if is_own else [places.array_elements(path, value)]
            return
        if issubclass(kind, _STREAMS) and not is_own:
            self.found.streams.append(path)
            if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
                watched.append(places.position(path, value))
        if _is_opaque(value):
            return
        if kind is types.FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield from _held(watched, places.field(name, cell, "cell_contents"))
            for name in () if is_library(value) else ("__code__", "__defaults__", "__kwdefaults__"):
                yield from _held(watched, places.field(f"{value.__name__}.{name}", value, name))
        elif kind is contextvars.ContextVar:
            yield from _held(watched, places.Contents(path, lambda: [value.get(None)]))
        elif issubclass(kind, weakref.ref):
            yield path, value()
        elif issubclass(kind, _WRAPPERS):
            yield from ((path, part) for part in gc.get_referents(value))
        elif issubclass(kind, places.CONTAINERS):
            watched.append(places.items(path, value))
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{path}[{key!r}]", item) for key, item in pairs)
        for base in value.__mro__ if issubclass(kind, type) else (kind,):
            yield base.__name__, base
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    yield from _held(watched, places.field(f"{path}.{name}", value, name))
        if is_own:
            yield from ((f"{path}.{k}", v) for k, v in getattr(value, "__dict__", {}).items())
        elif isinstance(getattr(value, "__dict__", None), dict | types.MappingProxyType):
            self._objects.append(attributes := places.Attributes(f"{path}.", value))
            watched.append(attributes)
            yield from self._named(attributes, self._names)


def _held(watched: list[Any], place: places.Contents) -> list[tuple[str, Any]]:
    watched.append(place)
    return [(place.path, item) for item in place.held]


def _is_opaque(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return _package(value.__name__) in _LIBRARIES
    if issubclass(kind, type):
        return is_library(value)
    return _package(kind.__module__) in _BOOKKEEPERS and not issubclass(kind, _MODELS)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _strings(constants: Iterable[Any]) -> list[str]:
    return [each for each in constants if isinstance(each, str) and each.isidentifier()]


def _data(namespace: Any) -> list[str]:
    """Return the names of what is not code. To follow all code would reach every module."""
    return [
        name
        for name, value in namespace.items()
        if not (str(name).startswith("__") or callable(value) or type(value) is types.ModuleType)
    ]
