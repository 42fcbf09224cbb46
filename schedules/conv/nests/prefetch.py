"""What a convolution's tiles fetch for later, and how they share that."""

import math

import halide as hl

from hlprims.algorithms.base import Prefetch, c, ceil_div, g, n, x, y
from hlprims.algorithms.forms.prefetch import Position, Turn, prefetch
from hlprims.algorithms.forms.tiling import Tiled, a, b, block, t
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import DataPass
from hlprims.problems.window import kernel_shape, taps
from hlprims.problems.winograd import by_phase
from hlprims.schedules.conv.direct import ConvSchedule, row_period, widest_map
from hlprims.schedules.conv.winograd import WinogradSchedule
from hlprims.schedules.targets import Target


def next_panel(
    inputs: Windowed, knobs: ConvSchedule, problem: DataPass, target: Target
) -> Prefetch | None:
    """The tiles of a band share the weights of the next tile of channels."""
    if knobs.prefetch_map:
        return _next_band(inputs, knobs, problem, target)
    if not knobs.prefetch:
        return None
    pack, channels = knobs.pack * inputs.factors.pack, knobs.channels(target)
    (_, height, width) = kernel_shape(problem.window)
    depth = ceil_div(problem.forward.group_inputs, pack)
    groups, panels, *panel = knobs.packings(problem, target)["w"][0].outputs[0].extents
    stored = math.prod(panel) // (channels * pack)

    def position(ic: hl.Expr, kx: hl.Expr, ky: hl.Expr, kz: hl.Expr) -> Position:
        following = c // channels + 1 + (g * panels if groups > 1 else 0)
        return Position(following * stored, ((kz * height + ky) * width + kx) * depth + ic // pack)

    across, down, _ = (slide.out for slide in inputs.window.slides)
    tiles = ceil_div(across, knobs.pixels * problem.phases)
    period = row_period(problem)
    rows = Turn.among(y // period, ceil_div(down, period), -(-knobs.rows // period))
    turns = [rows, Turn.among(x // knobs.pixels, tiles, knobs.columns)]
    steps = depth * taps(problem.window)
    return prefetch(inputs.buffers["w"], position, turns, steps, channels * pack, knobs.unroll)


def _next_band(
    inputs: Windowed, knobs: ConvSchedule, problem: DataPass, target: Target
) -> Prefetch | None:
    """The tiles of channels share the pixels of the tile that lies a band further along."""
    tensor = widest_map(problem)
    # In a fusion, a map may be a stage.
    if not tensor or not isinstance(data := inputs.buffers[tensor.name], hl.ImageParam):
        return None
    conv, pack, channels = problem.forward, inputs.factors.pack, tensor.shape[1]
    steps = ceil_div(conv.in_channels, knobs.pack * pack)
    width = ceil_div(knobs.pixels * channels, steps)

    def position(ic: hl.Expr, *_: hl.Expr) -> Position:
        pixel = n * inputs.window.slides[0].out + (x // knobs.pixels + knobs.columns) * knobs.pixels
        return Position(pixel, ic // (knobs.pack * pack))

    panels = ceil_div(conv.out_channels, knobs.channels(target))
    turns = [Turn(c // knobs.channels(target), panels, panels)]
    return prefetch(data, position, turns, steps, width, knobs.unroll, channels)


def next_block(
    inputs: Tiled, knobs: WinogradSchedule, problem: DataPass, target: Target
) -> Prefetch | None:
    """The runs of a band's Winograd tiles share the weights of the next block of input channels."""
    if not knobs.prefetch:
        return None
    conv, pack = by_phase(problem.forward), inputs.factors.pack
    across, down = (len(matrices.patch) for matrices in inputs.matrices)
    channels = ceil_div(conv.in_channels, pack)
    steps, width = min(knobs.depth // pack, channels), knobs.channels(target) * pack
    tiles = inputs.columns * inputs.grid[1] * (inputs.batch if knobs.images > 1 else 1)
    runs, most = (ceil_div(count, knobs.tiles) for count in (tiles, knobs.filled_band(conv)))
    turns = [Turn.among(t // knobs.tiles, runs, most)]
    matrix, point, points = c // knobs.channels(target), b * across + a, across * down
    if knobs.transform_weights:
        # All the points of a block come from the same few taps, and so share their fetch.
        width, turns = width * taps(conv.window), [Turn(point, points, points), *turns]
    else:
        matrix = matrix * points + point

    def position(ic: hl.Expr) -> Position:
        stored = channels + bool(problem.rounded_to)  # The scales are one more step.
        return Position(matrix * stored + (block + 1) * steps, ic // pack)

    return prefetch(inputs.buffers["w"], position, turns, steps, width, knobs.unroll)
