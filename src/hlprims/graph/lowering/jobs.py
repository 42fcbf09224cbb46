"""The job for each layer of a model: one kernel, for all the sizes that the layer may have."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from hlprims.engine.recipe import Recipe
from hlprims.generators.job import Job
from hlprims.problems import dims
from hlprims.problems.attention import FEW_QUERIES, Attention
from hlprims.problems.conv import DataPass
from hlprims.problems.dims import Dim
from hlprims.problems.gemm import Gemm
from hlprims.problems.problem import Problem
from hlprims.problems.sizes import standardized
from hlprims.problems.tensor import Digit, Tensor
from hlprims.schedules.targets import Target

Record = TypeVar("Record")


class Jobs:
    """Kernels leave to run time the sizes that are expressions.

    If a model is planned again at each size they take `any_size`, so that it compiles nothing then.
    """

    def __init__(self, any_size: bool = False, target: Target | None = None) -> None:
        self.any_size, self.target = any_size, target
        self._known: dict[Hashable, tuple[Job, Job]] = {}

    def with_run_time_sizes(self, recipe: Recipe) -> Recipe:
        problem, full = recipe.problem, recipe.problem.with_dynamic_sizes()
        axes = [
            (t.label(a), n) for t in problem.inputs + problem.outputs for a, n in enumerate(t.shape)
        ]
        free = {label for label, size in axes if isinstance(size, Dim)}
        if self.any_size:
            dynamic = full.dynamic
        elif isinstance(problem, Gemm) and not free:
            dynamic = ()  # Its tile can then suit a single row.
        else:
            dynamic = tuple(k for k in full.dynamic if k in problem.dynamic or k in free)
        for label, size in axes:
            if label not in dynamic:
                int(size)  # It is compiled in, so the plan holds only at its typical value.
        return replace(recipe, problem=replace(problem, dynamic=dynamic))

    def cases(self, problem: Problem) -> tuple[int, list[Problem]]:
        """Return examples to plan for. Of two, the first serves where the size is above 0."""
        example = at_sizes(problem, dims.generic)
        if isinstance(problem, Attention) and isinstance(problem.queries, Dim):
            few = [example.resized({"l": count}) for count in (FEW_QUERIES + 1, FEW_QUERIES)]
            return problem.queries - FEW_QUERIES, few
        # A picture's size is easier to guess than a recording's.
        if isinstance(example, DataPass) and {"ih", "iw"} <= {*example.dynamic}:
            example = replace(example, is_usual_size=not self.any_size)
        return 1, [example]

    def job(
        self,
        recipe: Recipe,
        example: Problem,
        constants: Sequence[str],
        pitches: tuple[tuple[str, int], ...],
    ) -> tuple[Job, Job]:
        """Return the job at the recipe's sizes, and the one that is compiled."""
        problem = example.canonical()
        outline = _outline(standardized(problem), problem.dynamic)
        is_few = isinstance(problem, Attention) and problem.queries <= FEW_QUERIES
        key = (recipe.algorithm, outline, problem.has_long_sums, is_few, tuple(constants), pitches)
        if key not in self._known:
            job = replace(recipe, problem=example).job(constants, self.target)
            job = replace(job, pitches=pitches)
            self._known[key] = job, job.nominal()
        job, compiled = self._known[key]
        return job.resized(recipe.problem), compiled


def at_sizes(record: Record, value_of: Callable[[int], int]) -> Record:
    """Return a problem with a number for each expression. A kernel reads a free gap itself."""
    part: Any = record
    if isinstance(part, Dim):
        part = value_of(part)
    elif isinstance(part, Digit):
        part = replace(part, gap=0) if part.is_free else part
    elif isinstance(part, tuple):
        items = [at_sizes(item, value_of) for item in part]
        part = part if all(a is b for a, b in zip(items, part, strict=True)) else tuple(items)
    elif is_dataclass(part) and not isinstance(part, type):
        new = {each.name: at_sizes(getattr(part, each.name), value_of) for each in fields(part)}
        part = part if all(v is getattr(part, k) for k, v in new.items()) else replace(part, **new)
    return part  # type: ignore[no-any-return]


def _outline(part: Any, dynamic: tuple[str, ...]) -> Any:
    """Return all of a problem but the strides that its kernel learns when it runs."""
    if isinstance(part, Tensor):
        return part.without_free_pitches(dynamic)
    if is_dataclass(part):
        return type(part), *(_outline(getattr(part, each.name), dynamic) for each in fields(part))
    return tuple(_outline(item, dynamic) for item in part) if isinstance(part, tuple) else part
