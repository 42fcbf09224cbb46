"""A copy. Between two layouts, that is a reorder."""

import halide as hl

from hlprims.algorithms.base import Inputs, Stages
from hlprims.problems.copy import Copy


def copy(problem: Copy, inputs: Inputs) -> Stages:
    axes = tuple(hl.Var(f"axis{i}") for i in range(len(problem.source.shape)))
    result = hl.Func("result")
    result[axes] = inputs[problem.source.name][axes]
    return Stages((result,))
