"""A user's primitive with two inputs, two outputs, packed weights and a length at run time."""

from dataclasses import dataclass, replace

import halide as hl
import numpy as np

from hlprims import extend
from hlprims.problems.reorder import Copy
from hlprims.problems.tensor import Digit
from hlprims.schedules.reorder.knobs import CopySchedule


@dataclass(frozen=True)
class Mix(extend.Problem):
    """y = w.T (a + b) + shift, and rest = a - b."""

    channels: int
    results: int
    length: int
    shift: int

    def __str__(self):
        return f"mb{self.batch}ic{self.channels}oc{self.results}iw{self.length}s{self.shift}"

    def _tensor(self, name, channels):
        return extend.Tensor(name, (self.batch, channels, self.length), labels=("mb", "", "iw"))

    def _inputs(self):
        w = extend.Tensor("w", (self.channels, self.results))
        return self._tensor("a", self.channels), self._tensor("b", self.channels), w

    def _outputs(self):
        return self._tensor("y", self.results), self._tensor("rest", self.channels)

    @property
    def flops(self):
        return 2 * self.batch * self.channels * self.results * self.length

    def with_dynamic_sizes(self):
        return replace(self, dynamic=("mb", "iw"))

    def resized(self, sizes):
        return replace(super().resized(sizes), length=sizes.get("iw", self.length))


def algorithm(problem, inputs):
    (x, c, n), (y, rest) = hl.vars("x c n"), hl.funcs("y rest")
    a, b, w = (inputs[name] for name in "abw")
    terms = (w[c, k] * (a[x, k, n] + b[x, k, n]) for k in range(problem.channels))
    y[x, c, n] = sum(terms, hl.f32(problem.shift))
    rest[x, c, n] = a[x, c, n] - b[x, c, n]
    return extend.Stages((y, rest))


@dataclass(frozen=True)
class MixSchedule(extend.Knobs):
    @classmethod
    def default(cls, problem, target):
        return cls()

    @classmethod
    def definition(cls, problem):
        return extend.Definition(algorithm, lambda *_: None)

    def packings(self, problem, target):
        copy = Copy(problem.inputs[2], (Digit(1), Digit(0)), dynamic=())
        return {"w": (copy, CopySchedule.default(copy, target))}


def expected(a, b, w, shift):
    return np.einsum("io,nix->nox", w, a + b) + shift, a - b


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def parse(text):
    keys = ("mb", "ic", "oc", "iw", "s")
    batch, *sizes = map(extend.parse_entries(text, keys, required=keys).get, keys)
    return Mix(*sizes, batch=batch)


def reference(problem, arrays):
    return expected(*map(arrays.get, "abw"), problem.shift)


ENTRY = extend.Primitive("mix", (MixSchedule,), parse, reference, weights=("w",))
"""Each test registers it for itself, since others go through all that is registered."""


def describe(arrays, shift):
    batch, channels, length = arrays["a"].shape
    return Mix(channels, arrays["w"].shape[1], length, shift, batch=batch)


@extend.primitive
def mix(a, b, w, shift, *, out=None):
    return extend.Request(ENTRY, describe, {"a": a, "b": b, "w": w}, (shift,), out, None, None)
