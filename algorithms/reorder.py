"""A copy. Between two layouts, that is a reorder."""

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, func
from hlprims.problems.reorder import Copy


def copy(problem: Copy, inputs: Inputs) -> Stages:
    axes = tuple(hl.Var(f"axis{i}") for i in range(len(problem.source.shape)))
    return Stages((func("result", axes, inputs[problem.source.name][axes]),))
