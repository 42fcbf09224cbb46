"""An entry for each chain of primitives, made from theirs when it is first asked for."""

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

import numpy as np

from hlprims.engine import tuning_log
from hlprims.engine.registry import PRIMITIVES, Primitive, Random, Sample, register, small_integers
from hlprims.generators.job import FusedJob, Job
from hlprims.ops.options import rounding
from hlprims.problems.fusion import Fusion, prefixed
from hlprims.problems.problem import Problem
from hlprims.schedules.custom import Schedule, for_any_target
from hlprims.schedules.fusion.knobs import FusionSchedule
from hlprims.schedules.targets import Target


@dataclass(frozen=True)
class _Chain(Primitive):
    parts: tuple[Primitive, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, ([part.name if part.is_built_in else part for part in self.parts],)

    @property
    def is_built_in(self) -> bool:
        return False

    @property
    def _kinds(self) -> Hashable:
        return tuple(part._kinds for part in self.parts)

    def untuned(
        self,
        problem: Problem,
        target: Target,
        algorithm: str = "auto",
        schedule: Schedule = None,
        constants: Collection[str] = (),
    ) -> Job:
        job = super().untuned(problem, target, algorithm, schedule, constants)
        return self._with_layers(job, problem, constants)

    def restored(
        self, entry: tuning_log.Entry, problem: Problem, target: Target, algorithm: str
    ) -> Job:
        job = super().restored(entry, problem, target, algorithm)
        return self._with_layers(job, problem, self.weights)

    def _with_layers(self, job: Job, problem: Problem, constants: Collection[str]) -> FusedJob:
        """Settle each layer as if it ran alone, so that it keeps any schedule that was tuned."""
        assert isinstance(problem, Fusion)
        parts = []
        for index, (part, layer) in enumerate(zip(self.parts, problem.layers, strict=True)):
            is_own = job.target.name == layer.isa
            schedule = layer.schedule if is_own else for_any_target(layer.schedule)
            fixed = [k for k, name in problem.sources(index).items() if name in constants]
            parts.append(part.job(layer.problem, job.target, layer.algorithm, schedule, fixed))
        own = {each.name: getattr(job, each.name) for each in fields(job)}
        return FusedJob(**own, layers=tuple(part.nominal() for part in parts))


def chain(parts: Sequence[Primitive]) -> Primitive:
    name, parts = "_then_".join(part.name for part in parts), tuple(parts)
    if isinstance(known := PRIMITIVES.get(name), _Chain) and known.parts == parts:
        return known
    return register(
        _Chain(
            name,
            (FusionSchedule,),
            _parse,
            functools.partial(_reference, parts),
            weights=tuple(prefixed(i, w) for i, part in enumerate(parts) for w in part.weights),
            sample=functools.partial(_sample, parts),
            tolerance=functools.partial(_tolerance, parts),
            parts=parts,
        )
    )


def _restored(parts: Sequence[Primitive | str]) -> Primitive:
    return chain([PRIMITIVES[part] if isinstance(part, str) else part for part in parts])


def _parse(text: str) -> NoReturn:
    raise ValueError("fused layers have no text; pass what hp.plan makes of hp.fuse")


def _reference(parts: Sequence[Primitive], problem: Fusion, arrays: Sample) -> tuple[Any, ...]:
    """Run the layers' references in turn, rounding each result to the type that holds it."""
    result = None
    for index, (part, layer) in enumerate(zip(parts, problem.problems, strict=True)):
        own, sources = {}, problem.sources(index)
        for tensor in layer.inputs:
            if isinstance(source := sources[tensor.name], str):
                own[tensor.name] = arrays[source]
            else:
                given = result if source is None else source
                own[tensor.name] = np.asarray(given).astype(tensor.dtype)
        (result,) = part.reference(layer, own)
    return (result,)


def _sample(parts: Sequence[Primitive], problem: Fusion, rng: Random) -> Sample:
    arrays = small_integers(problem, rng)
    for index, (part, layer) in enumerate(zip(parts, problem.problems, strict=True)):
        arrays |= {prefixed(index, name): array for name, array in part.sample(layer, rng).items()}
    return {tensor.name: arrays[tensor.name] for tensor in problem.inputs}


def _tolerance(parts: Sequence[Primitive], job: Job) -> float:
    """The errors add up. A later layer may not get small integers, and then its sums round too."""
    assert isinstance(job, FusedJob)
    pairs = zip(parts, job.layers, strict=True)
    own = sum(part.tolerance(layer) for part, layer in pairs if part.tolerance)
    return own + sum(map(rounding, job.layers[1:]))
