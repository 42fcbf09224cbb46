"""A model with named inputs. It is planned once for many sizes, and again only where it must be."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.recipe import Recipe
from hlprims.graph import algorithms, report, simplify
from hlprims.graph.executable import Executable, Resources, compile_kernels
from hlprims.graph.ir import UnsupportedError
from hlprims.graph.named import checked_inputs, describe, with_shapes, with_shared_sizes
from hlprims.graph.planner import Planner, Shape, Sketch, Source
from hlprims.graph.scheduling import Layer, Schedules
from hlprims.problems import guards
from hlprims.runtime import _native, locks

Array = NDArray[Any]
MAX_EXECUTABLES = 64
"""The plans that a model keeps."""
MAX_SETTING = 4096
"""The elements of an input that the model's shapes depend on."""
MAX_ATTEMPTS = 16
"""The plans that one call may make. Each gets further through the sizes that depend on data."""


class Buildable(ABC):
    """What `hp.build` makes a model's bundle of."""

    @abstractmethod
    def _bundle_planner(self) -> Planner:
        """Return one whose inputs have the bundle's sizes."""


class _Key(NamedTuple):
    """What a plan depends on beside sizes."""

    overridden: tuple[str, ...] = ()
    settings: tuple[tuple[str, Shape, bytes], ...] = ()


_USUAL = _Key()
_shape_of = operator.attrgetter("shape")


class _Plan(NamedTuple):
    key: _Key
    ready: Executable


class Model(Buildable):
    """A network that is ready to run. It may be called from many threads at once, and pickled.

    `inputs` and `outputs` give the name, the shape and the type of each.
    """

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, Any] | None,
        dtype: simplify.Precision,
        algorithm: str,
        is_eager: bool = True,
        schedules: Any = None,
    ):
        self.inputs, self.outputs = with_shapes(source.inputs, shapes or {}), tuple(source.outputs)
        self._options = simplify.checked(dtype), algorithms.checked(algorithm)
        self._source, self._shapes, self._resources = source, shapes, Resources()
        self._schedules, self._is_checked = Schedules.of(schedules), False
        self._planner = Planner(source, self.inputs, *self._options, {}, self._schedules)
        self._plans: list[_Plan] = []
        self._lock = locks.new()
        self._names = dict.fromkeys(each.name for each in self.inputs).keys()
        self._latest: tuple[_Key, Sequence[Shape]] | None = None
        if is_eager and not source.settings:
            self._add(_USUAL, self._planner, self._planner.foreseen())
            self._plans.reverse()

    def run(self, inputs: Mapping[str, Any]) -> list[Array]:
        """Return the outputs in the graph's order, for arrays by the names of the inputs."""
        _native.forget_entropy()
        # The runtime checks the arrays itself. What it declines is checked again, to say why.
        if isinstance(inputs, dict) and inputs.keys() == self._names:
            given = [*map(inputs.__getitem__, self._names)]
            if found := _tried(self._plans, _USUAL, given):
                self._latest = _USUAL, [*map(_shape_of, given)]
                return found[1]
        return self._run(*self._call(inputs))[1]

    @property
    def layers(self) -> Mapping[str, Recipe]:
        """The problem of each kernel by its name in the report, for `hlprims.explore`.

        Free sizes are those of the latest call, or before any the ones that were planned for.
        """
        if self._latest is None and self._plans:
            return report.Layers(self._plans[0].ready.layers_with({}).values())
        ready, given = self._latest_plan()
        return report.Layers(ready.layers_at(given).values())

    def report(self, inputs: Mapping[str, Any] | None = None) -> str:
        """Return a table of the layers. Given inputs, time each within a run on those."""
        if inputs is None:
            ready, given = self._latest_plan()
        else:
            key, given = self._call(inputs)
            ready = self._run(key, given)[0]
        layers = ready.layers_at(given)
        rows, obstacle = report.rows_of(layers.values()), self._planner.obstacle
        seconds = [] if inputs is None else ready.time(given)[list(layers)].tolist()
        return (
            f"{report.table(rows, seconds)}\n"
            f"{len(rows)} kernels, {ready.constant_bytes / 1e6:.1f} MB of packed weights, "
            f"an arena of {ready.arena_bytes(given) / 1e6:.1f} MB"
            f"{report.remark(layers.values(), self._options[0])}"
            + f"; it is planned for each size, because of {obstacle}"
            * bool(obstacle)
        )

    def __repr__(self) -> str:
        return describe(self.inputs, self.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._shapes, *self._options, True, self._schedules)

    def _profile(self, inputs: Mapping[str, Any]) -> list[tuple[Layer, float]]:
        key, given = self._call(inputs)
        ready = self._run(key, given)[0]
        seconds = ready.time(given).tolist()
        return [(each, seconds[i]) for i, each in ready.layers_at(given).items()]

    def _call(self, inputs: Mapping[str, Any]) -> tuple[_Key, list[Array]]:
        """Return the key of a call's plan, and its arrays in order."""
        source, wanted, settings = self._source, tuple(self._planner.inputs), []
        names = inputs if source.defaults and isinstance(inputs, Mapping) else ()
        if overridden := tuple(sorted(name for name in names if name in source.defaults)):
            source = source.taking(overridden)
            wanted += tuple(source.inputs[len(wanted) :])
        given = [
            np.require(array, requirements=["C", "A", "E"])
            for array in checked_inputs(wanted, inputs)
        ]
        for each, array in zip(wanted, given, strict=True):
            if each.name in source.settings:
                if array.size > MAX_SETTING:
                    raise UnsupportedError(
                        f"the model's shapes depend on the values in {each.name!r}"
                    )
                settings.append((each.name, array.shape, array.tobytes()))
        return _Key(overridden, tuple(settings)), given

    def _run(self, key: _Key, given: Sequence[Array]) -> tuple[Executable, list[Array]]:
        found, observed = _tried(self._plans, key, given), dict[str, int]()
        for _ in range(MAX_ATTEMPTS):
            if found:
                self._latest = self._latest if key.overridden else (key, [a.shape for a in given])
                return found
            with guards.spelling_out(observed):
                ready = self._planned(key, given, observed)
            if not (found := _tried([_Plan(key, ready)], key, given)):
                if observed:  # It was made for these very inputs.
                    with self._lock:
                        self._plans = [plan for plan in self._plans if plan.ready is not ready]
                observed |= ready.bound_sizes(given)
        raise UnsupportedError("a loop's shapes change in a way that no one plan follows")

    def _planned(
        self, key: _Key, given: Sequence[Array], observed: Mapping[str, int] | None = None
    ) -> Executable:
        """Only planning takes the lock, so that it does not hold up calls that have a plan."""
        with self._lock:
            for own, ready in () if observed else self._plans:
                if own == key and ready.arena_bytes(given) >= 0:
                    return ready
            planner = self._planner_of(key)
            self._add(key, planner, [planner.sketch([array.shape for array in given], observed)])
            return self._plans[0].ready

    def _planner_of(self, key: _Key) -> Planner:
        if key == _USUAL:
            return self._planner
        source = self._source.taking(key.overridden)
        inputs = [*self._planner.inputs, *source.inputs[len(self._planner.inputs) :]]
        dtypes = {each.name: each.dtype for each in inputs}
        settings = {
            name: np.ndarray(shape, dtypes[name], data) for name, shape, data in key.settings
        }
        return Planner(source, inputs, *self._options, settings, self._schedules)

    def _add(self, key: _Key, planner: Planner, sketches: Iterable[Sketch]) -> None:
        programs = list(map(planner.program, sketches))
        if programs and not self._is_checked:
            layers = [call.label for program in programs for call in program.calls()]
            planned = {origin.layer for layer in layers for origin in layer.origins}
            self._schedules.check(layers, {*self._source.branched} - planned)
            self._is_checked = True
        compile_kernels(programs)
        for program in programs:
            plan = _Plan(key, Executable(program, self._resources))
            self._plans = [plan, *self._plans][:MAX_EXECUTABLES]

    def _latest_plan(self) -> tuple[Executable, list[Array]]:
        key, shapes = self._latest_call()
        given = [np.empty(s, i.dtype) for s, i in zip(shapes, self._planner.inputs, strict=True)]
        return self._planned(key, given), given

    def _latest_call(self) -> tuple[_Key, Sequence[Shape]]:
        if all(each.is_fixed() for each in self._planner.inputs) and not self._source.settings:
            return _USUAL, self._planner.guess()[0]
        if self._latest is None:
            raise ValueError(
                f"the model's shapes are not fixed: give shapes, or run it first\n{self}"
            )
        return self._latest

    def _bundle_planner(self) -> Planner:
        # A flag that chooses a branch needs no plan of its own, since a program has branches.
        given = self._planner.inputs
        if names := [
            i.name for i in given if i.name in self._source.settings and i.dtype != "bool"
        ]:
            raise UnsupportedError(f"a bundle's shapes cannot depend on the values in {names[0]!r}")
        inputs = with_shared_sizes(self._source.inputs, given)
        for i, each in enumerate(inputs):
            if not each.is_bounded():
                shape = self._latest_call()[1][i]
                pairs = zip(each.shape or shape, shape, strict=True)
                inputs[i] = each._replace(
                    shape=tuple(a if isinstance(a, range) else b for a, b in pairs)
                )
        return Planner(self._source, inputs, *self._options, {}, self._schedules)


def _tried(
    plans: Sequence[_Plan], key: _Key, given: Sequence[Any]
) -> tuple[Executable, list[Array]] | None:
    for plan in plans:
        if plan.key == key and (results := plan.ready(given)) is not None:
            return plan.ready, results
    return None
