"""The job for each layer of a model. A layer keeps its kernel when the model's sizes change."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from hlprims.engine.recipe import Recipe
from hlprims.generators.job import Job
from hlprims.problems.gemm import Gemm
from hlprims.problems.take import Take
from hlprims.problems.tensor import Tensor
from hlprims.schedules.targets import Target

SIZES = ("fixed", "batch", "any")
"""Which of a model's sizes its kernels leave to run time."""


class Jobs:
    def __init__(self, sizes: str, target: Target | None = None) -> None:
        self.sizes, self.target = sizes, target
        self._known: dict[Hashable, Job] = {}

    def loosened(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the run-time sizes that the model wants."""
        problem = recipe.problem
        # Indices are flattened, so their count follows the batch.
        if self.sizes == "any" or (self.sizes == "batch" and isinstance(problem, Take)):
            problem = problem.with_dynamic_sizes()
        elif self.sizes == "fixed" and isinstance(problem, Gemm):
            problem = replace(problem, dynamic=())  # Its tile can then suit a single row.
        return replace(recipe, problem=problem)

    def job(
        self, recipe: Recipe, constants: Sequence[str], pitches: tuple[tuple[str, int], ...]
    ) -> tuple[Job, Job]:
        """Return the job at these sizes, and the one whose kernel serves it."""
        problem = recipe.problem.canonical()
        smallest = _outline(problem.resized(problem.least_sizes()), problem.dynamic)
        key = (recipe.algorithm, smallest, problem.has_long_sums, tuple(constants), pitches)
        if key not in self._known:
            self._known[key] = replace(recipe.job(constants, self.target), pitches=pitches)
        return self._known[key].resized(recipe.problem), self._known[key]


def _outline(part: Any, dynamic: tuple[str, ...]) -> Any:
    """Return all of a problem but the strides that its kernel learns when it runs."""
    if isinstance(part, Tensor):
        return part.without_free_pitches(dynamic)
    if is_dataclass(part):
        return type(part), *(_outline(getattr(part, each.name), dynamic) for each in fields(part))
    return tuple(_outline(item, dynamic) for item in part) if isinstance(part, tuple) else part
