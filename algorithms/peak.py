"""Chains of multiply-adds that touch no memory."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, x
from hlprims.problems.peak import Peak


def peak(problem: Peak, inputs: Inputs) -> "PeakStages":
    chain, result = hl.funcs("chain result")
    steps, start = hl.RDom([(0, problem.steps)], "step"), inputs["x"]
    chain[x] = start[x]
    # A reduction must mention its domain; the clamp folds to 0.
    chain[x] = chain[x] * start[hl.min(steps.x, 0)] + start[1]
    result[x] = chain[x]
    return PeakStages((result,), chain, steps)


@dataclass(frozen=True)
class PeakStages(Stages):
    chain: hl.Func
    steps: hl.RDom
