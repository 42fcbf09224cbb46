"""A user's own function in place of one of the loop nests."""

import inspect
import io
import pickle
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from hlprims.problems.checks import one_of
from hlprims.schedules.knobs import Knobs

PARAMETERS = ("stages", "out", "outputs", "inputs", "knobs", "problem", "target")
"""What the function is given, if it asks by name. Its first parameter is always the stages."""


@dataclass(frozen=True, repr=False)
class CustomSchedule:
    """A function that schedules an algorithm's stages, and the knobs that go with it.

    The knobs choose the algorithm and the layout of its packed weights, and the function may read
    them. A class of knobs stands for its default rule. If none are given, they are the function's
    attribute `knobs`, where it has one.
    """

    function: Callable[..., object]
    knobs: Knobs | type[Knobs] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.function, type) or not callable(self.function):
            raise TypeError(f"a schedule's function must be a function, not {self.function!r}")
        if self.knobs is None:
            object.__setattr__(self, "knobs", getattr(self.function, "knobs", None))
        kind = self.knobs if isinstance(self.knobs, type) else type(self.knobs)
        if self.knobs is not None and not issubclass(kind, Knobs):
            raise TypeError(f"knobs must be such as a ConvSchedule, not {self.knobs!r}")
        _wanted(self.function)

    def __repr__(self) -> str:
        # A repeated call finds its plan by this, and a function may be defined again.
        return f"CustomSchedule({self.name} at {id(self.function):#x}, {self.knobs!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (pickled(self.function), self.knobs)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


Schedule: TypeAlias = Knobs | CustomSchedule | Callable[..., object] | str | None


@dataclass(frozen=True)
class CustomNest:
    """The function as it was when a job was settled, in a form that reaches other processes."""

    name: str
    token: str
    """Unique. Nothing tells what all a function depends on, so its kernel is never reused."""
    function: bytes = field(repr=False, compare=False)

    @classmethod
    def of(cls, schedule: CustomSchedule) -> Self:
        return cls(schedule.name, uuid.uuid4().hex, pickled(schedule.function))

    def __call__(self, stages: object, **offered: object) -> None:
        function = pickle.loads(self.function)
        function(stages, **{name: offered[name] for name in _wanted(function)})


def for_any_target(schedule: Schedule) -> Schedule:
    """Leave out the knobs, which count one target's registers and lanes."""
    if isinstance(getattr(getattr(schedule, "function", schedule), "knobs", None), Knobs):
        return None  # A function that carries its knobs has their numbers in its directives.
    if isinstance(schedule, CustomSchedule) and isinstance(schedule.knobs, Knobs):
        return CustomSchedule(schedule.function, type(schedule.knobs))
    return None if isinstance(schedule, Knobs) else schedule


def _wanted(function: Callable[..., object]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise TypeError("a schedule's function must take the algorithm's stages")
    return [
        one_of("a parameter of a schedule's function", p.name, PARAMETERS[1:])
        for p in parameters[1:]
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and (p.default is p.empty or p.name in PARAMETERS)
    ]


def pickled(value: object) -> bytes:
    """Pickle by value what cannot be imported, such as a notebook's functions and classes."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            halide = sys.modules.get("halide")
            if halide and type(part) in (halide.Var, halide.RVar):
                return _loop, (type(part).__name__, part.name())
            return super().reducer_override(part)

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"a schedule or a primitive may use only what pickles: {error}") from None
    return stream.getvalue()


def _loop(kind: str, name: str) -> Any:
    """A loop variable is nothing but its name."""
    return getattr(__import__("halide"), kind)(name)


def _restored(function: bytes, knobs: Knobs | type[Knobs] | None) -> CustomSchedule:
    return CustomSchedule(pickle.loads(function), knobs)
