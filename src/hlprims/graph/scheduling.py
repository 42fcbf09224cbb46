"""What `schedules=` means for the layers of a model."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from hlprims.engine import schedule_text
from hlprims.engine.recipe import Recipe
from hlprims.engine.schedule_text import Wanted
from hlprims.generators.job import Job
from hlprims.graph.ir import Origin, UnsupportedError
from hlprims.schedules.custom import CustomNest, CustomSchedule
from hlprims.schedules.targets import Target

_HELPERS = ("copy", "cast")
"""The operations that we add, on behalf of a node."""


class ScheduleError(UnsupportedError):
    """A layer cannot have the schedule that it was given."""


class Layer(NamedTuple):
    """What a report says of a call."""

    origins: Sequence[Origin]
    recipe: Recipe | None = None
    algorithm: str = ""
    condition: int = 1
    """It runs at the sizes where this is above 0."""
    name: str = ""
    schedule: str = ""
    """Where that came from: "rule", "tuning log", "given" or "source"."""


class Schedules:
    """`named` has those of some layers. With `is_source` the others follow their source kernels."""

    def __init__(self, named: Mapping[str, Any] = {}, is_source: bool = False) -> None:
        self.named, self.is_source = dict[str, Wanted](), is_source
        for name, schedule in named.items():
            if not isinstance(name, str):
                raise TypeError(f"the keys of schedules must be layers' names, not {name!r}")
            try:
                self.named[name] = schedule_text.read(schedule)
            except (TypeError, ValueError) as error:
                raise type(error)(f"the schedule of {name!r}: {error}") from None
        self._nests: dict[object, CustomNest] = {}

    @classmethod
    def of(cls, given: Any) -> Self:
        """Read the argument `schedules`."""
        if isinstance(given, cls):
            return given
        if isinstance(given, Mapping | None):
            return cls(given or {})
        if isinstance(given, str) and given == "source":
            return cls(is_source=True)
        raise (ValueError if isinstance(given, str) else TypeError)(
            f'schedules must be a dict by the names of layers, or "source", not {given!r}'
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedules, (self.named, self.is_source)

    def settled(
        self,
        name: str | None,
        recipe: Recipe,
        constants: Sequence[str],
        target: Target | None,
        takes_knobs: bool,
    ) -> tuple[Recipe, Job]:
        """Return a layer's recipe with its schedule, and its job. One that is not named is None."""
        if name is not None:
            wanted = self.named[name] if takes_knobs else schedule_text.elsewhere(self.named[name])
            knobs = wanted.knobs if isinstance(wanted, CustomSchedule) else wanted
            if getattr(knobs, "algorithm", recipe.algorithm) != recipe.algorithm:
                recipe = replace(recipe, algorithm="auto")  # The knobs have the last word.
            try:
                recipe = recipe.with_schedule(wanted, constants, target)
                return recipe, self._job(recipe, constants, target)
            except (TypeError, ValueError) as error:
                where = f" on {target.name}" if target else ""
                raise ScheduleError(f"the schedule of {name!r}{where}: {error}") from error
        if self.is_source and recipe.schedule is None:
            source = replace(recipe, schedule="source")
            try:
                return source, source.job(constants, target)
            except ValueError:  # It has no source kernel, which the report shows.
                pass
        given = recipe.schedule if takes_knobs else schedule_text.elsewhere(recipe.schedule)
        recipe = replace(recipe, schedule=given)
        return recipe, self._job(recipe, constants, target)

    def check(self, layers: Iterable[Layer], later: Collection[str] = ()) -> None:
        """Refuse a name that no layer has. The nodes in `later` may be in plans yet to be made."""
        layers = list(layers)
        known = {layer.name: layer for layer in layers if layer.recipe}
        for name in (name for name in self.named if name not in known):
            if any(name == layer.name for layer in layers):
                raise ScheduleError(f"the layer {name!r} is plain C, and has no schedule")
            if not any(name == node or name.startswith((f"{node}:", f"{node}#")) for node in later):
                raise ScheduleError(unknown(name, known))

    def _job(self, recipe: Recipe, constants: Sequence[str], target: Target | None) -> Job:
        """A function is taken as it first was, so that all plans and layers share its kernels."""
        job = recipe.job(constants, target)
        if not job.custom:
            return job
        function = getattr(recipe.schedule, "function", recipe.schedule)
        return replace(job, custom=self._nests.setdefault(function, job.custom))


def unknown(name: str, layers: Mapping[str, Layer]) -> str:
    """Say that there is no such layer, and which one may be meant."""
    for other, layer in layers.items():
        if any(name == o.layer and o.operation not in _HELPERS for o in layer.origins):
            return f"{name!r} is fused into the layer {other!r}, so use that name"
    near = difflib.get_close_matches(str(name), layers, n=1, cutoff=0)
    return f"the model's report has no layer {name!r}" + "".join(
        f"; did you mean {each!r}?" for each in near
    )


def name_for(origins: Sequence[Origin], taken: Collection[str]) -> str:
    """Name a kernel after its first node. A copy for that node, or a second kernel, says so."""
    named = next((origin for origin in origins if origin.layer), None)
    name = named.layer if named else origins[0].operation if origins else "copy"
    if named and named.operation in _HELPERS:
        name += f":{named.operation}"
    numbered = (f"{name}#{number}" for number in range(2, len(taken) + 3))
    return name if name not in taken else next(k for k in numbered if k not in taken)
