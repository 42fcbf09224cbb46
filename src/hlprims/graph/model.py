"""A model with named inputs, which is translated and planned for each of their sizes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.graph import algorithms, report
from hlprims.graph.executable import Executable, Layer, Resources
from hlprims.graph.ir import Graph, UnsupportedError
from hlprims.graph.lower import lower
from hlprims.graph.named import Named, checked_inputs, describe, with_shapes
from hlprims.graph.simplify import DTYPES, simplify
from hlprims.problems.checks import one_of
from hlprims.runtime import locks

Shape = tuple[int, ...]
MAX_EXECUTABLES = 64
"""The sizes of input that a model stays ready for."""
MAX_SETTING = 4096
"""The elements of an input that the model's shapes depend on."""


class Buildable(ABC):
    """What `hp.build` makes a model's bundle of."""

    @abstractmethod
    def _whole_graph(self) -> tuple[Graph, Sequence[str], Sequence[str]]:
        """Return the simplified graph, and the names of its inputs and of its outputs."""


class Source(ABC):
    """A front end's side of a model."""

    inputs: Sequence[Named]
    outputs: Sequence[Named]
    settings: Sequence[str] = ()
    """The inputs whose values the plan depends on, such as a shape to reshape to."""
    defaults: Collection[str] = ()
    """Further inputs, which are constants in a call that does not give them."""

    def taking(self, names: Collection[str]) -> "Source":
        """Return the model in which these of the `defaults` follow the other inputs."""
        return self

    @abstractmethod
    def translate(self, shapes: Sequence[Shape], settings: Mapping[str, NDArray[Any]]) -> Graph: ...


class _Key(NamedTuple):
    shapes: tuple[Any, ...]
    settings: tuple[bytes, ...] = ()
    overridden: tuple[str, ...] = ()


class _Planner(NamedTuple):
    source: Source
    dtype: str
    algorithm: str
    resources: Resources

    def graph(self, key: _Key) -> Graph:
        source = self.source.taking(key.overridden)
        named = {
            each.name: (shape, each.dtype)
            for each, shape in zip(source.inputs, key.shapes, strict=True)
        }
        settings = {
            name: np.ndarray(*named[name], data)
            for name, data in zip(source.settings, key.settings, strict=True)
        }
        return simplify(source.translate(key.shapes, settings), self.dtype, self.algorithm)

    def executable(self, key: _Key) -> Executable:
        program = lower(self.graph(key), self.resources.jobs)
        self.resources.compile([program])
        return Executable(program, self.resources)


class Model(Buildable):
    """A network that is ready to run. It may be called from many threads at once.

    `inputs` and `outputs` give the name, the shape and the type of each.
    """

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, Any] | None,
        dtype: str,
        algorithm: str,
        is_eager: bool = True,
    ):
        if dtype in ("int8", "uint8"):
            raise ValueError(f"dtype cannot be {dtype!r}: give a file that has been quantised")
        self.inputs, self.outputs = with_shapes(source.inputs, shapes or {}), tuple(source.outputs)
        is_fixed = all(each.is_fixed() for each in self.inputs) and not source.settings
        sizes = (
            "fixed" if is_fixed else "batch" if all(i.is_fixed(1) for i in self.inputs) else "any"
        )
        self._planner = _Planner(
            source, one_of("dtype", dtype, DTYPES), algorithms.checked(algorithm), Resources(sizes)
        )
        self._ready: dict[_Key, Executable] = {}
        self._lock = locks.new()
        self._latest = _Key(tuple(each.shape for each in self.inputs)) if is_fixed else None
        if self._latest and is_eager:
            self._executable(self._latest)

    def run(self, inputs: Mapping[str, Any]) -> list[NDArray[Any]]:
        """Return the outputs in the graph's order, for arrays by the names of the inputs."""
        key, given = self._call(inputs)
        return list(self._executable(key)(given))

    def report(self, inputs: Mapping[str, Any] | None = None) -> str:
        """Return a table of the layers. Given inputs, time each within a run on those."""
        key, given = (self._latest_key(), None) if inputs is None else self._call(inputs)
        ready = self._executable(key)
        rows = list(map(report.row_of, ready.layers))
        return (
            f"{report.table(rows, () if given is None else ready.time(given).tolist())}\n"
            f"{len(rows)} kernels, {ready.constant_bytes / 1e6:.1f} MB of packed weights, "
            f"an arena of {ready.arena_bytes / 1e6:.1f} MB"
        )

    def __repr__(self) -> str:
        return describe(self.inputs, self.outputs)

    def _profile(self, inputs: Mapping[str, Any]) -> list[tuple[Layer, float]]:
        key, given = self._call(inputs)
        ready = self._executable(key)
        return list(zip(ready.layers, ready.time(given).tolist(), strict=True))

    def _call(self, inputs: Mapping[str, Any]) -> tuple[_Key, list[NDArray[Any]]]:
        """Return the key of a call's plan, and its arrays in order."""
        source, wanted, settings = self._planner.source, self.inputs, []
        names = inputs if source.defaults and isinstance(inputs, Mapping) else ()
        if overridden := tuple(sorted(name for name in names if name in source.defaults)):
            source = source.taking(overridden)
            wanted += tuple(source.inputs[len(wanted) :])
        given = checked_inputs(wanted, inputs)
        for each, array in zip(wanted, given, strict=True):
            if each.name in source.settings:
                if array.size > MAX_SETTING:
                    raise UnsupportedError(
                        f"the model's shapes depend on the values in {each.name!r}"
                    )
                settings.append(array.tobytes())
        return _Key(tuple(array.shape for array in given), tuple(settings), overridden), given

    def _executable(self, key: _Key) -> Executable:
        """Only planning takes the lock, so that a new size does not hold up calls at old ones."""
        if not (ready := self._ready.get(key)):
            with self._lock:
                ready = self._ready.get(key) or self._planner.executable(key)
                self._ready = dict([*self._ready.items(), (key, ready)][-MAX_EXECUTABLES:])
        self._latest = self._latest if key.overridden else key
        return ready

    def _latest_key(self) -> _Key:
        if self._latest is None:
            raise ValueError(
                f"the model's shapes are not fixed: give shapes, or run it first\n{self}"
            )
        return self._latest

    def _whole_graph(self) -> tuple[Graph, Sequence[str], Sequence[str]]:
        if settings := self._planner.source.settings:
            raise UnsupportedError(
                f"a bundle's shapes are fixed, but these depend on the values in {settings[0]!r}"
            )
        graph = self._planner.graph(self._latest_key())
        return graph, [each.name for each in self.inputs], [each.name for each in self.outputs]
