"""From a convolution's finished sum to its result: the scales, the bias and the post-ops."""

import halide as hl

from hlprims.algorithms import scalar
from hlprims.algorithms.base import Inputs, c, n, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.problems.conv import DataPass
from hlprims.problems.tensor import Tensor


def finished(problem: DataPass, value: hl.Expr, inputs: Inputs, has_bias: bool = False) -> hl.Expr:
    """Return the sum at `[x, y, z, c, n]` after the scales, the bias and the post-ops."""
    value = dtypes.dequantized(value, problem, inputs, scaled_channel(problem, c))
    if problem.bias and not has_bias:
        value = dtypes.added(value, bias(problem, inputs), problem)
    here, is_strict = (x, y, z, c, n), bool(problem.quantization)
    return scalar.apply(problem.post, value, here, inputs, problem.outputs[0], is_strict)


def bias(problem: DataPass, inputs: Inputs) -> hl.Expr:
    return dtypes.real(inputs["bias"][c], Tensor("bias", (), dtype=problem.bias_dtype), inputs)


def scaled_channel(problem: DataPass, channel: hl.Expr) -> hl.Expr:
    """The weights of a transposed convolution have an axis only for the channels of one group."""
    return (
        channel
        if problem.output_axis == 0 or problem.groups == 1
        else channel % problem.group_inputs
    )
