"""The job for each layer of a model: one kernel, for all the sizes that the layer may have."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, TypeVar

from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.job import Job
from hlprims.graph.scheduling import Layer, ScheduleError, Schedules
from hlprims.problems import dims, guards
from hlprims.problems.attention import FEW_QUERIES, Attention
from hlprims.problems.conv import DataPass
from hlprims.problems.dims import Dim
from hlprims.problems.gemm import Gemm
from hlprims.problems.low_bit_gemm import FEW_ROWS, LowBitGemm
from hlprims.problems.problem import Problem
from hlprims.problems.sizes import examples, standardized, symbolic
from hlprims.problems.tensor import Digit, Tensor
from hlprims.schedules.targets import Target

Record = TypeVar("Record")


class Choice(NamedTuple):
    job: Job
    """At the layer's sizes."""
    compiled: Job
    layer: Layer


class Jobs:
    """Kernels leave to run time the sizes that are expressions.

    If a model is planned again at each size they take `any_size`, so that it compiles nothing then.
    Of a bundle's targets, `own` is the one that given knobs are for.
    """

    def __init__(
        self,
        any_size: bool = False,
        target: Target | None = None,
        schedules: Schedules | None = None,
        own: Target | None = None,
    ) -> None:
        self.any_size, self.target, self._own = any_size, target, own
        self.schedules = schedules or Schedules()
        self._known: dict[Hashable, tuple[Recipe, Job, Job]] = {}

    def choices(self, recipe: Recipe, name: str | None, constants: Sequence[str]) -> list[Choice]:
        """Return a layer's kernel, or two that share its sizes. `name` is that of its schedule."""
        free = self.with_run_time_sizes(recipe)
        condition, cases = self._cases(free.problem)
        found, refusals = [], 0
        for example, holds in zip(cases, (condition, 1 - condition), strict=False):
            try:
                found.append(self._choice(free, example, name, constants, holds))
            except ScheduleError:
                # Knobs may suit only one of the two.
                if (refusals := refusals + 1) == len(cases):
                    raise
                found.append(self._choice(free, example, None, constants, holds))
        return found

    def with_run_time_sizes(self, recipe: Recipe) -> Recipe:
        if not PRIMITIVES[recipe.primitive].is_built_in:
            return replace(recipe, problem=_with_run_time_sizes(recipe.problem))
        problem, full = recipe.problem, recipe.problem.with_dynamic_sizes()
        axes = _axes(problem)
        free = {label for label, size in axes if isinstance(size, Dim)}
        if free and not free >= {*full.dynamic} - {*problem.dynamic}:
            # A guard may fix a window's output, and leave its input a remainder of the stride.
            formulas = symbolic(at_sizes(full, dims.generic)).formulas
            free |= {k for k, n in formulas.items() if free & {s.text for s in dims.symbols(n)}}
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

    def _cases(self, problem: Problem) -> tuple[int, list[Problem]]:
        """Return examples to plan for. Of two, the first serves where the size is above 0."""
        example = at_sizes(problem, dims.generic)
        label, rows, few = _rows(problem)
        if isinstance(rows, Dim):
            # A residual has the same rows, under a label of its own.
            alike = (k for k, n in examples(problem).items() if k.endswith(f"_{label}") and n != 1)
            labels = [label, *alike]
            return rows - few, [example.resized(dict.fromkeys(labels, n)) for n in (few + 1, few)]
        # A picture's size is easier to guess than a recording's, unless the model works it out.
        if isinstance(example, DataPass) and {"ih", "iw"} <= {*example.dynamic}:
            is_computed = any(dims.stage(size) for _, size in _axes(problem)[2:4])
            example = replace(example, is_usual_size=not (self.any_size or is_computed))
        return 1, [example]

    def _choice(
        self,
        recipe: Recipe,
        example: Problem,
        name: str | None,
        constants: Sequence[str],
        condition: int,
    ) -> Choice:
        # We know what the canonical form leaves out only for our own primitives.
        problem = example.canonical() if PRIMITIVES[recipe.primitive].is_built_in else example
        target, own = self.target, self._own
        outline = _outline(standardized(problem), problem.dynamic)
        _, rows, few = _rows(problem)
        asked = recipe.primitive, recipe.algorithm, recipe.schedule, recipe.pitches, name
        key = (*asked, outline, problem.has_long_sums, rows <= few, tuple(constants))

        def settled(key: Hashable, posed: Recipe) -> tuple[Recipe, Job, Job]:
            if key not in self._known:
                served = {each.serving(example).name for each in (target, own) if each}
                first, job = self.schedules.settled(name, posed, constants, target, len(served) < 2)
                self._known[key] = first, job, job.nominal()
            return self._known[key]

        # Layers that differ only in their run-time sizes share the kernel of the first.
        first, job, compiled = settled(key, replace(recipe, problem=example))
        planned = examples(first.problem if first.problem.dynamic == example.dynamic else example)
        if example != first.problem:
            # The tuning log also tells apart problems that have the same canonical form.
            free = {k: planned[k] for k in example.dynamic if k in planned}
            with contextlib.suppress(ValueError):
                posed = replace(recipe, problem=example.resized(free))
                if posed.is_tuned():
                    first, job, compiled = settled((key, str(posed.problem)), posed)
        sizes, problem = examples(recipe.problem), recipe.problem
        if isinstance(problem, DataPass) and isinstance(example, DataPass):
            problem = replace(problem, is_usual_size=example.is_usual_size)
            # Outside a model weights count as constants, for which the rule may choose otherwise.
            first = first if "w" in constants else replace(first, algorithm=job.algorithm)
        others = ((k, planned[k]) for k in example.dynamic if planned.get(k) != sizes.get(k))
        whole = replace(first, problem=problem, planned_at=tuple(others), is_in_model=True)
        origin = "tuning log" if job.tuned else "rule"
        if first.schedule:
            origin = "source" if first.schedule == "source" else "given"
        layer = Layer((), whole, job.algorithm, condition, schedule=origin)
        return Choice(job.resized(recipe.problem), compiled, layer)


def _rows(problem: Problem) -> tuple[str, int, int]:
    """Where a few rows have a kernel of their own, return their label, count and limit."""
    if isinstance(problem, Attention):
        return "l", problem.queries, FEW_QUERIES
    return ("mb", problem.rows, FEW_ROWS) if isinstance(problem, LowBitGemm) else ("", 0, 0)


def _axes(problem: Problem) -> list[tuple[str, int]]:
    tensors = problem.inputs + problem.outputs
    return [(tensor.label(a), n) for tensor in tensors for a, n in enumerate(tensor.shape)]


def _with_run_time_sizes(problem: Problem) -> Problem:
    """For a primitive from outside, leave just the batch to run time, or else all that can be."""
    if any(isinstance(size, Dim) and k not in problem.dynamic for k, size in _axes(problem)):
        with contextlib.suppress(ValueError):  # It may need fixed sizes.
            problem = problem.with_dynamic_sizes()
    for _, size in (axis for axis in _axes(problem) if axis[0] not in problem.dynamic):
        int(size)  # It is compiled in, so the plan holds only at its typical value.
    # So is a size that has reached the problem in some other way than as such an axis.
    left = at_sizes(problem, lambda size: guards.simplified((size,))[0])
    sizes = {label: size for label, size in _axes(left) if label in left.dynamic}
    if at_sizes(left, dims.generic).resized(sizes) != left:
        at_sizes(left, int)
    return problem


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
    if is_dataclass(part) and not isinstance(part, type):
        return type(part), *(_outline(getattr(part, each.name), dynamic) for each in fields(part))
    return tuple(_outline(item, dynamic) for item in part) if isinstance(part, tuple) else part
