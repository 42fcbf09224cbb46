"""The coordinates of a problem on arrays of any rank."""

import halide as hl

from hlprims.algorithms.base import Inputs
from hlprims.algorithms.forms import dtypes
from hlprims.problems.strided import Strided
from hlprims.problems.tensor import Tensor


def axes_of(problem: Strided) -> tuple[hl.Var, ...]:
    """Return a variable for each canonical axis, innermost first, named as its label is."""
    return tuple(hl.Var(f"axis{axis}") for axis in reversed(range(len(problem.lead.shape))))


def element(tensor: Tensor, problem: Strided, inputs: Inputs) -> hl.Expr:
    """Return the number that an input has at the problem's coordinates."""
    stored = inputs[tensor.name][*inputs.broadcast(tensor, axes_of(problem))]
    return dtypes.real(stored, tensor, inputs)
