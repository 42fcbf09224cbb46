"""Direct convolution, forward and backward to the data.

    sums[x, y, z, c, n] += weights[kx, ky, kz, ic, c] * source[x * stride + kx - pad, ..., ic, n]
    result[x, y, z, c, n] = post_ops(sums[x, y, z, c, n] + bias[c])

Backward is the same sum, with the window reversed and the weights transposed.
"""

from dataclasses import dataclass, field

import halide as hl

from hlprims.algorithms.base import Stages, c, domain, g, n, x, y, z
from hlprims.algorithms.forms.epilogue import finished
from hlprims.algorithms.forms.operands import HERE, ByTap, Operands
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import DataPass
from hlprims.problems.window import kernel_shape


def direct(problem: DataPass, inputs: Windowed) -> "DirectStages":
    """Here `c` and `ic` are an output and an input channel, both counted within the group `g`."""
    accumulator, result = hl.funcs("accumulator result")
    form = Operands(problem, inputs)
    source, weights = form.source, form.weights

    depth, height, width = kernel_shape(problem.window)
    taps = domain(ic=form.channels, kx=width, ky=height, kz=depth)
    ic, kx, ky, kz = taps.x, taps.y, taps.z, taps.w
    # Forward, ix = x * stride + kx * dilation - pad, and likewise iy and iz.
    ix, iy, iz = inputs.window.positions(taps, (x, y, z), (kx, ky, kz))

    weight, element = weights[kx, ky, kz, ic, c, g], source[ix, iy, iz, g * form.channels + ic, n]
    accumulator[HERE] = form.start
    accumulator[HERE] += form.product(weight, element, taps)

    by_tap = form.by_tap(accumulator, taps)
    sums, total = form.sums(by_tap.total if by_tap else accumulator)
    result[x, y, z, c, n] = finished(problem, total, inputs)
    return DirectStages(
        (result,), form.padded, accumulator, sums, taps, offsets=form.offsets, by_tap=by_tap
    )


@dataclass(frozen=True)
class DirectStages(Stages):
    source: hl.Func
    """The input, with any zeros that the window reads around it."""
    accumulator: hl.Func
    """Indexed `[x, phase, y, z, c, g, n]`. Only a strided backward pass has a second `phase`."""
    sums: hl.Func
    """The finished accumulator, for a schedule that keeps it in memory."""
    taps: hl.RDom
    """Input channel, kx, ky and kz."""
    offsets: hl.Func | None = field(default=None, kw_only=True)
    """What the sums of quantised data start from, if that is not 0. Indexed without `n`."""
    by_tap: ByTap | None = field(default=None, kw_only=True)
