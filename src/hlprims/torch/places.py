"""Places where Python keeps a value. Each remembers what it held, and can put that back."""

import collections
import contextlib
import gc
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hlprims.torch import weights

PLAIN = (bool, int, float, str, bytes, type(None))
CONTAINERS = (dict, list, set, bytearray, collections.deque)


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and a == b)


class Contents:
    """A sequence of objects, such as the items of a list or the one in a closure's cell."""

    def __init__(
        self, path: str, read: Callable[[], list[Any]], write: Callable[[Any], Any] | None = None
    ) -> None:
        self.path, self._read, self._write, self.held = path, read, write, read()

    def is_current(self) -> bool:
        now, held = self._read(), self.held
        return len(now) == len(held) and (
            all(map(operator.is_, now, held)) or all(map(is_same, now, held))
        )

    def changes(self) -> dict[str, Any]:
        if self.is_current():
            return {}
        known = set(map(id, self.held))
        return {self.path: [item for item in self._read() if id(item) not in known]}

    def restore(self) -> None:
        if self._write:
            self._write(self.held)


class Attributes:
    """Those of an object, a class or a module that have one of some names, or may get one."""

    def __init__(self, path: str, owner: Any) -> None:
        self.path, self.owner = path, owner
        self._names: set[str] = set()
        self._held: dict[str, Any] = {}

    def add(self, names: Iterable[str]) -> dict[str, Any]:
        """Watch these too, and return the values of those that are new."""
        new = set(names) - self._names
        self._names |= new
        found = {name: value for name, value in self._read().items() if name in new}
        self._held |= found
        return found

    def is_current(self) -> bool:
        now, held = self._read(), self._held
        return now.keys() == held.keys() and all(map(is_same, map(now.get, held), held.values()))

    def changes(self) -> dict[str, Any]:
        now = self._read()
        return {self.path + name: now.get(name) for name in self._changed(now)}

    def restore(self) -> None:
        owner, is_class = self.owner, isinstance(self.owner, type)
        for name in self._changed(self._read()):
            if name not in self._held:
                delattr(owner, name) if is_class else namespace(owner).pop(name)
            elif is_class:
                setattr(owner, name, self._held[name])
            else:
                namespace(owner)[name] = self._held[name]

    def _read(self) -> dict[str, Any]:
        entries = namespace(self.owner)
        return {name: entries[name] for name in entries.keys() & self._names}

    def _changed(self, now: Mapping[str, Any]) -> list[str]:
        held = self._held
        return [k for k in now.keys() | held if not is_same(now.get(k, ...), held.get(k, ...))]


def namespace(owner: Any) -> Any:
    """A plain dict stands for the module whose globals it is."""
    return owner if type(owner) is dict else vars(owner)


def items(path: str, container: Any) -> Contents:
    is_dict = isinstance(container, dict)

    def write(held: list[Any]) -> None:
        container.clear()
        if is_dict:
            container.update(dict(zip(held, held[len(held) // 2 :], strict=False)))
        else:
            (container.update if isinstance(container, set) else container.extend)(held)

    return Contents(path, lambda: [*container, *(container.values() if is_dict else ())], write)


def field(path: str, owner: Any, name: str) -> Contents:
    """An attribute that lies in no dict, such as a slot or the contents of a cell."""

    def read() -> list[Any]:
        with contextlib.suppress(AttributeError, ValueError):
            return [getattr(owner, name)]
        return []

    return Contents(
        path, read, lambda held: setattr(owner, name, *held) if held else delattr(owner, name)
    )


def position(path: str, iterator: Iterator[Any]) -> Contents:
    """It shows in a counter's text, a list iterator's length or a generator's locals."""
    return Contents(
        path, lambda: [repr(iterator), operator.length_hint(iterator), *gc.get_referents(iterator)]
    )


def elements(path: str, tensor: Tensor) -> Contents:
    def form() -> tuple[Any, ...]:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    before, data = form(), tensor.detach()
    copy = weights.Copies([data])

    def write(_: Any) -> None:
        tensor.data = data
        copy.restore()

    return Contents(path, lambda: [form() == before and copy.are_current()], write)


def array_elements(path: str, array: NDArray[Any]) -> Contents:
    copy = array.copy()
    return Contents(path, lambda: [array.tobytes()], lambda _: np.copyto(array, copy))
