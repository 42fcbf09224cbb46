"""A recurrent layer, a step at a time in float64."""

import numpy as np

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.recurrence import Recurrence


def recurrence(problem: Recurrence, arrays: Arrays) -> tuple[Array]:
    h, c = arrays["h"].astype(np.float64), arrays.get("c", 0)
    y = np.empty(problem.outputs[0].shape)
    for step in range(problem.steps)[:: -1 if problem.is_reversed else 1]:
        given, recalled = arrays["shares"][step], h @ arrays["r"]
        sums = np.split(given + recalled, problem.gates, 1)
        gates = [(1 + np.tanh(each / 2)) / 2 for each in sums]
        if problem.cell == "lstm":
            c = y[1, step] = gates[2] * c + gates[0] * np.tanh(sums[3])
            h = gates[1] * np.tanh(c)
        else:
            last = np.s_[:, -problem.width :]
            new = np.tanh(given[last] + gates[1] * (recalled[last] + arrays["bias"]))
            h = gates[0] * h + (1 - gates[0]) * new
        y[0, step] = h
    return (y,)
