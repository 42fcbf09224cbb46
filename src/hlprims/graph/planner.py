"""Plans a model for all the sizes of its inputs that are like some typical ones."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hlprims.engine.program import Program
from hlprims.graph.ir import Graph, UnsupportedError
from hlprims.graph.lowering import Jobs, lower
from hlprims.graph.named import Named
from hlprims.graph.scheduling import Schedules
from hlprims.graph.simplify import Precision, simplify
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.guards import Guards
from hlprims.schedules.targets import Target

Shape = tuple[int, ...]
Settings = Mapping[str, NDArray[Any]]
GUESSED_BATCH, GUESSED_LENGTH, GUESSED_SIDE = 2, 64, 256
"""Before any request. The sides of a map survive many halvings, and a length suits most tables."""
OTHER_GUESSES = (2, 1, 0, 4096)


class Source(ABC):
    """A front end's side of a model."""

    inputs: Sequence[Named]
    outputs: Sequence[Named]
    settings: Sequence[str] = ()
    """The inputs whose values the plan depends on, such as the axes of a sum."""
    defaults: Collection[str] = ()
    """Further inputs, which are constants in a call that does not give them."""
    branched: Collection[str] = ()
    """The names of the nodes within branches, which only some plans may have."""

    def taking(self, names: Collection[str]) -> "Source":
        """Return the model in which these of the `defaults` follow the other inputs."""
        return self

    @abstractmethod
    def translate(self, shapes: Sequence[Shape], settings: Settings) -> Graph: ...


class Sketch(NamedTuple):
    """A simplified graph, and what it took for granted about its symbols."""

    graph: Graph
    guards: Guards

    @property
    def shapes(self) -> list[Shape]:
        return [value.first_shape for value in self.graph.inputs]

    def values_at(self, shapes: Sequence[Shape]) -> dict[str, int] | None:
        """Return those of the symbols, or None unless the sketch holds for these shapes."""
        values: dict[str, int] = {}
        for own, given in zip(itertools.chain(*self.shapes), itertools.chain(*shapes), strict=True):
            if (values.setdefault(str(own), given) if isinstance(own, dims.Dim) else own) != given:
                return None
        return values if self.guards.hold_at(values) else None


class Planner:
    def __init__(
        self,
        source: Source,
        inputs: Sequence[Named],
        dtype: Precision,
        algorithm: str,
        settings: Settings,
        schedules: Schedules | None = None,
    ) -> None:
        self.schedules = schedules or Schedules()
        self.source, self.inputs, self.settings = source, inputs, settings
        self._options = dtype, algorithm
        self._jobs: dict[tuple[bool, Target | None], Jobs] = {}
        self._takes_symbols: bool | None = None
        self.obstacle = ""
        """Why the model has had to be planned for single sizes, if it has."""

    def sketch(self, shapes: Sequence[Shape], observed: Mapping[str, int] | None = None) -> Sketch:
        """Sizes of 0 and 1 are compiled in, since they often take another way through a model."""
        obstacle = self.obstacle
        if self._takes_symbols is not False and not self._is_fixed:
            try:
                made = self._sketched(shapes, 2, Guards(observed=observed))
            except (TypeError, ValueError) as error:
                obstacle = str(error)  # If it is the model's fault, numbers will meet it too.
            else:
                self._takes_symbols = True
                return made
        try:
            made = self._sketched(shapes, MAX_EXTENT + 1, Guards(observed=observed))
        except ValueError as error:
            if isinstance(error, UnsupportedError) or not (blame := self._blame(shapes, observed)):
                raise
            raise ValueError(f"{error}; this follows from {blame}") from error
        # Some size passes through a value, such as a float, that no expression follows.
        self._takes_symbols, made.guards.has_pins = bool(self._takes_symbols), not self._is_fixed
        self.obstacle = obstacle
        return made

    def foreseen(self) -> Iterator[Sketch]:
        """Yield one for made-up sizes, and any more that a batch of 1 or a single token needs."""
        if not (shapes := self.guess()):
            return
        if self._is_fixed:
            yield self.sketch(shapes[0])
            return
        made: list[Sketch] = []
        with contextlib.suppress(TypeError, ValueError):
            made.append(self._guessed(shapes[0]))
        if not made or made[0].guards.has_pins:
            return
        self._takes_symbols = True
        yield made[0]
        for pair in zip(shapes[1:], self.guess(least=2)[1:], strict=True):
            other, double = (_consistent(made[0], each) for each in pair)
            # Where 2 is too few as well, 1 is no case of its own, but just an input that is short.
            is_special = made[0].values_at(double) is not None
            if is_special and all(sketch.values_at(other) is None for sketch in made):
                with contextlib.suppress(TypeError, ValueError):
                    made.append(self._sketched(other, 2, Guards()))
                    yield made[-1]

    def guess(self, least: int = 1) -> list[list[Shape]]:
        """Return usual shapes, and then those with one item, one token, or both."""
        if any(each.shape is None for each in self.inputs):
            return []
        batches = {each.shape[0] for each in self.inputs if each.shape and each.shape[1:]}
        usual = itertools.product((GUESSED_BATCH, least), (GUESSED_LENGTH, least))
        return [[_guess(each, batches, *sizes) for each in self.inputs] for sizes in usual]

    def program(
        self,
        sketch: Sketch,
        target: Target | None = None,
        has_room: bool = False,
        own: Target | None = None,
    ) -> Program:
        """With `has_room` the caller gives all outputs, even those whose sizes depend on data.

        Of a bundle's targets, `own` is the one that given knobs are for.
        """
        asked = sketch.guards

        def lowered() -> Program:
            new = Jobs(asked.has_pins, target, self.schedules, own)
            jobs = self._jobs.setdefault((asked.has_pins, target), new)
            return lower(sketch.graph, jobs, has_room=has_room)

        with asked.recording():
            return replace(guards.settled(lowered), guards=list(asked.conditions))

    def sharing(self, shapes: Sequence[Shape] = ()) -> list[list[Hashable]]:
        """Return a key for each axis, which those of one name and one range have in common."""
        keys: list[list[Hashable]] = []
        for i, (own, each) in enumerate(zip(self.source.inputs, self.inputs, strict=True)):
            sizes = each.shape if each.shape is not None else [None] * len(shapes[i])
            pairs = enumerate(zip(own.shape or sizes, sizes, strict=True))
            keys.append([(name, n) if isinstance(name, str) else (i, k) for k, (name, n) in pairs])
        return keys

    def failure(
        self, shapes: Sequence[Shape], observed: Mapping[str, int] | None
    ) -> tuple[Sequence[Shape], Guards]:
        """For shapes that have no sketch, return their symbols, and where planning fails alike."""
        try:
            self._sketched(shapes, 0, asked := Guards(observed=observed))
        except ValueError:
            return self._symbols(shapes, 0, asked), asked
        except TypeError:
            pass
        return shapes, Guards()

    @property
    def _is_fixed(self) -> bool:
        return all(each.is_fixed() for each in self.inputs)

    def _guessed(self, shapes: Sequence[Shape]) -> Sketch:
        """A made-up size yields to what the model needs, such as a mask as long as its cache."""
        made = self._sketched(shapes, 0, Guards(is_guess=True))
        return (
            made
            if made.values_at(shapes) is not None
            else self._sketched(_consistent(made, shapes), 0, Guards())
        )

    def _sketched(self, shapes: Sequence[Shape], least: int, asked: Guards) -> Sketch:
        """Where the model cannot take the guess for a size that data will tell, try others."""
        before, guesses, tried = asked.saved(), dict[str, int](), Counter[str]()
        errors: list[ValueError] = []
        while True:
            try:
                with asked.recording():
                    graph = self.source.translate(
                        self._symbols(shapes, least, asked), self.settings
                    )
                    return Sketch(simplify(graph, *self._options), asked)
            except ValueError as error:
                blamed = {atom.text for atom in asked.unseen(asked.latest)}
                if not blamed or isinstance(error, UnsupportedError):
                    raise
                errors.append(error)
                if not (left := [name for name in blamed if tried[name] < len(OTHER_GUESSES)]):
                    raise errors[0] from errors[0].__cause__  # The last guess was the oddest.
            guesses |= {name: OTHER_GUESSES[tried[name]] for name in left}
            tried.update(left)
            vars(asked).update(before, guesses=guesses)
            before = asked.saved()

    def _symbols(self, shapes: Sequence[Shape], least: int, asked: Guards) -> list[Shape]:
        """Return the shapes with a symbol for each free size from `least` on."""
        symbols: dict[Any, int] = {}

        def size_of(stated: Any, shared: Hashable, size: int) -> int:
            if isinstance(stated, int) or size < least:
                return size
            # Some files give one name to sizes that differ.
            if (key := (shared, size)) not in symbols:
                allowed = stated if isinstance(stated, range) else range(MAX_EXTENT + 1)
                made = symbols[key] = dims.symbol(
                    f"size{len(symbols)}", size, allowed[0], allowed[-1]
                )
                asked.conditions |= dict.fromkeys([made - allowed[0], allowed[-1] - made])
                asked.record(-((made - allowed[0]) % allowed.step))
            return symbols[key]

        parts = zip(self.inputs, self.sharing(shapes), shapes, strict=True)
        return [tuple(map(size_of, i.shape or [None] * len(s), keys, s)) for i, keys, s in parts]

    def _blame(self, shapes: Sequence[Shape], observed: Mapping[str, int] | None) -> str:
        """Name the axes that were in question when planning failed."""
        if self._is_fixed:
            return ""
        symbolic, asked = self.failure(shapes, observed)
        blamed, axes = {atom.text for atom in dims.symbols(asked.latest)}, dict[int, str]()
        for each, shape in zip(self.inputs, symbolic, strict=True):
            for axis, size in (pair for pair in enumerate(shape) if str(pair[1]) in blamed):
                axes.setdefault(
                    size, f"axis {axis} of {each.name!r}, which is {dims.typical(size)}"
                )
        return " and ".join(axes.values())


def _guess(named: Named, batches: Collection[Any], items: int, tokens: int) -> Shape:
    """A vector is taken for a sequence, unless it is as long as another input's batch."""
    assert named.shape is not None
    rank, sizes = len(named.shape), []
    for axis, stated in enumerate(named.shape):
        is_batch = axis == 0 and (rank > 1 or (stated is not None and stated in batches))
        size = items if is_batch else GUESSED_SIDE if rank > 3 else tokens
        if isinstance(stated, range):
            size = stated[min(max(-((stated.start - size) // stated.step), 0), len(stated) - 1)]
        sizes.append(stated if isinstance(stated, int) else size)
    return tuple(sizes)


def _consistent(sketch: Sketch, shapes: Sequence[Shape]) -> list[Shape]:
    """Return the shapes in which the sizes that follow from others do so."""
    pairs = zip(itertools.chain(*sketch.shapes), itertools.chain(*shapes), strict=True)
    values = {str(own): given for own, given in pairs}

    def number(size: int) -> int:
        return int(dims.evaluate(sketch.guards.simplified(size), lambda atom: values[atom.text]))

    return [tuple(map(number, shape)) for shape in sketch.shapes]
