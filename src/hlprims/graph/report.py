"""A model's layers as a table: what each computes, how, and for how long."""

from collections.abc import Sequence
from typing import NamedTuple

from hlprims.graph.lowering.steps import Layer


class Row(NamedTuple):
    layer: str
    operations: str
    result: str
    place: str
    """"hlprims", or the framework that runs it and why."""
    algorithm: str = ""
    problem: str = ""
    """With its layouts and types."""


def row_of(layer: Layer) -> Row:
    name = next((origin.layer for origin in layer.origins if origin.layer), "")
    if not layer.recipe:
        work = layer.origins[0].operation if layer.origins and not layer.algorithm else "pack"
        return Row(name, work, "", "hlprims", layer.algorithm)
    problem, operations = layer.recipe.problem, " + ".join(o.operation for o in layer.origins)
    shape = "x".join(map(str, problem.outputs[0].shape))
    return Row(
        name,
        operations or "copy",
        shape,
        "hlprims",
        layer.algorithm,
        f"{layer.recipe.primitive} {problem}",
    )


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
            "problem",
        ]
    ]
    lines += [[*row[:4], time, *row[4:]] for row, time in zip(rows, times, strict=True)]
    if len(seconds):
        lines.append(["", "total", "", "", f"{sum(seconds) * 1e3:.3f}", "", ""])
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
