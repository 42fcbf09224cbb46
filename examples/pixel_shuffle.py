"""A primitive from outside hlprims: pixel shuffle, which turns channels into a larger image."""

from dataclasses import dataclass

import halide as hl

from hlprims import extend


@dataclass(frozen=True)
class PixelShuffle(extend.Problem):
    shape: tuple[int, int, int]
    factor: int
    row_axis = -2  # A band of rows reads only a band of rows, so fusion may cut them.

    def __post_init__(self):
        if self.factor < 1 or self.shape[0] % self.factor**2:
            raise ValueError(f"{self.shape[0]} channels do not make squares of {self.factor}")

    def __str__(self):
        return "mb{}ic{}ih{}iw{}r{}".format(self.batch, *self.shape, self.factor)

    def _inputs(self):
        return (extend.Tensor("x", (self.batch, *self.shape), labels=("mb",)),)

    def _outputs(self):
        (channels, height, width), r = self.shape, self.factor
        shape = (self.batch, channels // r**2, height * r, width * r)
        return (extend.Tensor("y", shape, labels=("mb",)),)


def algorithm(problem, inputs):
    (x, y, c, n), result, r = hl.vars("x y c n"), hl.Func("result"), problem.factor
    result[x, y, c, n] = inputs["x"][x // r, y // r, (c * r + y % r) * r + x % r, n]
    return extend.Stages((result,))


def nest(stages, outputs, knobs, problem, target):
    # Unrolling x by the factor makes each load dense, and Halide interleaves the stores.
    x, y, vector, lane, band = hl.vars("x y vector lane band")
    out, guard = outputs[0].func, hl.TailStrategy.GuardWithIf
    out.split(x, vector, x, problem.factor).split(vector, vector, lane, target.lanes, guard)
    out.unroll(x).vectorize(lane).split(y, band, y, knobs.rows, guard).parallel(band)


@dataclass(frozen=True)
class ShuffleSchedule(extend.Knobs):
    rows: int

    @classmethod
    def default(cls, problem, target):
        return cls(rows=max(target.l1_bytes // (4 * problem.outputs[0].shape[-1]), 1))

    @classmethod
    def definition(cls, problem):
        return extend.Definition(algorithm, nest)


def reference(problem, arrays):
    squares = arrays["x"].reshape(problem.batch, -1, *[problem.factor] * 2, *problem.shape[1:])
    return (squares.transpose(0, 1, 4, 2, 5, 3).reshape(problem.outputs[0].shape),)


def parse(text):
    keys = ("mb", "ic", "ih", "iw", "r")
    batch, *shape, factor = map(extend.parse_entries(text, keys, required=keys).get, keys)
    return PixelShuffle(tuple(shape), factor, batch=batch)


ENTRY = extend.register(extend.Primitive("pixel_shuffle", (ShuffleSchedule,), parse, reference))


def describe(arrays, factor):
    batch, *shape = arrays["x"].shape
    return PixelShuffle(tuple(shape), factor, batch=batch)


@extend.primitive
def pixel_shuffle(x, factor, *, out=None, isa=None, schedule=None):
    return extend.Request(ENTRY, describe, {"x": x}, (factor,), out, isa, schedule)
