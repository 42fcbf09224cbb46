"""A model's layers as a table: what each computes, how, and for how long."""

import functools
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hlprims.engine import problem_text
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.graph.scheduling import Layer, unknown
from hlprims.graph.simplify import Precision, name_of
from hlprims.problems.conv import DataPass
from hlprims.problems.problem import Problem
from hlprims.problems.sizes import examples
from hlprims.schedules.custom import CustomSchedule

_PLAIN = r"[\w ,.:=+-]*"


class Row(NamedTuple):
    layer: str
    operations: str
    result: str
    place: str
    """"hlprims", or the framework that runs it and why."""
    algorithm: str = ""
    schedule: str = ""
    dtype: str = ""
    """That of a product's factors, or else of the result."""
    problem: str = ""
    """As the command line takes it."""


class Layers(Mapping[str, Recipe]):
    """A model's kernels by their names in its report, each a problem for `hlprims.explore`."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers = {layer.name: layer for layer in layers if layer.recipe}

    def __getitem__(self, name: str) -> Recipe:
        if name not in self._layers:
            raise KeyError(unknown(name, self._layers))
        recipe = self._layers[name].recipe
        assert recipe
        return recipe

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        pairs = zip(self, rows_of(self._layers.values()), strict=True)
        return "\n".join(f"{name}: {row.problem}" for name, row in pairs)


def rows_of(layers: Iterable[Layer]) -> list[Row]:
    text_of = functools.cache(_text_of)  # A model repeats its layers.

    def row(layer: Layer) -> Row:
        if not (recipe := layer.recipe):
            work = layer.origins[0].operation if layer.origins and not layer.algorithm else "pack"
            return Row(layer.name, work, "", "hlprims", layer.algorithm)
        operations = " + ".join(origin.operation for origin in layer.origins) or "copy"
        shapes = ",".join("x".join(map(str, tensor.shape)) for tensor in recipe.problem.outputs)
        how = layer.algorithm, layer.schedule, _type_of(recipe.problem)
        return Row(
            layer.name, operations, shapes, "hlprims", *how, text_of(recipe, layer.algorithm)
        )

    return list(map(row, layers))


def _type_of(problem: Problem) -> str:
    return problem.rounded_to or (problem.factors or problem.outputs)[-1].dtype


def remark(layers: Iterable[Layer], dtype: Precision) -> str:
    """Return the end of a summary, which says why a model in int8 has wider convolutions."""
    problems = (layer.recipe.problem for layer in layers if layer.recipe)
    count = sum(isinstance(each, DataPass) and _type_of(each) != "int8" for each in problems)
    if not count or name_of(dtype) != "int8":
        return ""
    if isinstance(dtype, str):
        return "; without calibration, convolutions run in int16, or in float32 if that is as fast"
    return f"; calibration left {count} of the convolutions wider than int8"


def _text_of(recipe: Recipe, algorithm: str) -> str:
    """Leave out the settings that change nothing, and add quotes if a shell needs them."""
    primitive, problem = PRIMITIVES[recipe.primitive], recipe.problem
    if isinstance(recipe.schedule, CustomSchedule):  # A function has no text.
        recipe = replace(recipe, schedule=None, algorithm=algorithm)
    present = examples(problem).items()
    recipe = replace(recipe, planned_at=tuple(k for k in recipe.planned_at if k not in present))
    if recipe.algorithm != "auto":
        usual = replace(recipe, algorithm="auto")
        is_alike = usual.job(primitive.weights) == recipe.job(primitive.weights)
        recipe = usual if is_alike else recipe
    said = {key: getattr(recipe, key) for key in problem_text.SETTINGS}
    text = problem_text.written(primitive, problem, said)
    return f"{primitive.name} {text if re.fullmatch(_PLAIN, text) else shlex.quote(text)}"


def table(rows: Sequence[Row], seconds: Sequence[float] = ()) -> str:
    times = [f"{time * 1e3:.3f}" for time in seconds] or [""] * len(rows)
    lines = [
        [
            "layer",
            "operations",
            "result",
            "runs on",
            "ms" * bool(len(seconds)),
            "algorithm",
            "schedule",
            "type",
            "problem",
        ]
    ]
    lines += [[*row[:4], time, *row[4:]] for row, time in zip(rows, times, strict=True)]
    if len(seconds):
        lines.append(["", "total", "", "", f"{sum(seconds) * 1e3:.3f}", "", "", "", ""])
    # A model's names are text, whatever they hold.
    lines = [
        ["".join(c if c.isprintable() else "?" for c in cell) for cell in line] for line in lines
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = (
        [
            cell.rjust(n) if i == 4 else cell.ljust(n)
            for i, (cell, n) in enumerate(zip(line, widths, strict=True))
            if n
        ]
        for line in lines
    )
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)
