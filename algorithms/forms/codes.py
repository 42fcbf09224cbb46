"""Weights as codes of a few bits in words, and the data in the order in which those come out.

A word is cut into as many units as an instruction multiplies at once: one, two halves or four
bytes. One shift and one mask then leave a code in each unit. That is a phase of the word.
"""

from dataclasses import dataclass
from math import gcd

import halide as hl

from hlprims.algorithms.base import Inputs, domain, func
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.prefetch import prefetching
from hlprims.algorithms.forms.quantizing import quantized
from hlprims.problems.low_bit_gemm import WORD_BITS, LowBitGemm

unit, phase, word, run, block, half, column, row = hl.vars("unit phase word run block half j i")

SHORT_RUN = 32
"""Half so many products of 4 bits by int8 add up to at most 30,480, which int16 holds."""
MOST_STEPS = 127
LEAST_TOP = 1e-35
"""A block of smaller numbers is rounded as if it held this, whose step is a normal number."""


@dataclass(frozen=True)
class Codes:
    problem: LowBitGemm
    inputs: Inputs

    @property
    def phases(self) -> int:
        return WORD_BITS // self.problem.bits // self.inputs.factors.pack

    @property
    def shift(self) -> int:
        """What a code loses, to fit a dot product that takes only signed bytes."""
        return 128 * (self.problem.bits == 8 and self.inputs.factors.data == "int8")

    def scale(self, column: hl.Expr, block: hl.Expr) -> hl.Expr:
        return dtypes.from_bits(self._word(column, block, self.problem.words))

    def zero_point(self, column: hl.Expr, block: hl.Expr) -> hl.Expr:
        if not self.problem.has_zero_points:
            return hl.f32(1 << self.problem.bits - 1)
        return dtypes.from_bits(self._word(column, block, self.problem.words + 1))

    def weight(self, column: hl.Expr, k: hl.Expr) -> hl.Expr:
        """Return the number that a code stands for."""
        bits, size, count = self.problem.bits, self.problem.block, self.phases
        held = self._word(column, k // size, k // count % self.problem.words)
        code = hl.f32(hl.i32((held >> hl.u32(k % count * bits)) & (1 << bits) - 1))
        return (code - self.zero_point(column, k // size)) * self.scale(column, k // size)

    def factors(self) -> hl.Func:
        """Return the codes as they are multiplied, by `[unit, phase, word, block]`.

        The units count on from each column's word to the next column's.
        """
        bits, pack = self.problem.bits, self.inputs.factors.pack
        held, width = self._word(unit // pack, block, word), WORD_BITS // pack
        place, mask = hl.u32(phase * bits), hl.u32((1 << bits) - 1)
        if pack == 1:
            kept = self._kept(phase)
            code = hl.f32(hl.i32((held >> place - kept) & (mask << kept)))
        else:
            ones = sum(1 << width * each for each in range(pack))
            held = ((held >> place) & mask * ones) ^ hl.u32(self.shift) * ones
            dtype = dtypes.halide_type(self.inputs.factors.data)
            code = hl.extract_bits(dtype, held, unit % pack * width)
        return func("codes", (unit, phase, word, block), code)

    def products(self, terms: hl.Func, codes: hl.Func) -> "Products":
        """Return the products in a block, which x86 adds up in pairs if it has no VNNI.

        That instruction gives int16, where the pairs of a short run can stay without saturating.
        """
        inputs, pack, words = self.inputs, self.inputs.factors.pack, self.problem.words
        if inputs.factors.sums != "int16":
            k = domain(k_unit=pack, k_phase=self.phases, k_word=words)
            code = prefetching(codes[column * pack + k.x, k.y, k.z, block], k, inputs)
            term = terms[(block * words + k.z) * pack + k.x, k.y, row]
            return Products(dtypes.product(code, term, inputs), k)
        runs = self.problem.block // gcd(self.problem.block, SHORT_RUN)
        k, pairs = domain(k_unit=2, k_phase=self.phases, k_word=words // runs), hl.Func("pairs")
        place, number = half * 2 + k.x, run * (words // runs) + k.z
        code = prefetching(codes[column * pack + place, k.y, number, block], k, inputs)
        product = dtypes.product(
            code, terms[(block * words + number) * pack + place, k.y, row], inputs
        )
        here, each = (half, column, row, run, block), domain(half=2, run=runs)
        pairs[here] = hl.i16(0)
        pairs[here] = hl.saturating_add(pairs[here], product)
        return Products(hl.i32(pairs[each.x, column, row, each.y, block]), k, pairs, each)

    def staged(self) -> "Staged":
        problem, pack, size = self.problem, self.inputs.factors.pack, self.problem.block
        k, term = hl.Var("k"), domain(term=size)
        # Rows past the end repeat the last, so that a tile may overhang.
        last = self.inputs.extent(problem.a, 0) - 1
        value = self.inputs["a"][hl.min(hl.likely(k), problem.k - 1), hl.min(row, last)]
        padded = func("padded", (k, row), hl.select(k < problem.k, hl.likely(value), 0.0))

        tops = steps = None
        if problem.rounds_a:
            # The bits of magnitudes are ordered like them, with NaN on top.
            tops = func("tops", (block, row), dtypes.bits_of(hl.f32(LEAST_TOP)))
            magnitude = dtypes.bits_of(padded[block * size + term.x, row]) & 0x7FFFFFFF
            tops[block, row] = hl.max(tops[block, row], magnitude)
            top = dtypes.from_bits(tops[block, row])
            pair = dtypes.quotient(top, MOST_STEPS), dtypes.quotient(MOST_STEPS, top)
            steps = func("steps", (block, row), pair)
            whole = quantized(padded[k, row] * steps[k // size, row][1], 1.0, 0, "int8")
            padded = func("rounded", (k, row), whole)

        sums = hl.Int(32) if problem.rounds_a else hl.Float(32)
        totals = func("totals", (block, row), hl.cast(sums, 0))
        totals[block, row] += hl.cast(sums, padded[block * size + term.x, row])

        value = padded[unit * self.phases + phase, row]
        if pack == 1:
            value = hl.strict_float(value * dtypes.from_bits(127 - self._kept(phase) << 23))
        value = hl.cast(dtypes.halide_type(self.inputs.factors.dtype), value)
        return Staged(func("terms", (unit, phase, row), value), totals, padded, tops, steps)

    def _word(self, column: hl.Expr, block: hl.Expr, place: hl.Expr) -> hl.Expr:
        return hl.Expr(self.inputs["blocks"][block * self.problem.pitch + place, column])

    def _kept(self, phase: hl.Expr) -> hl.Expr:
        """A code that becomes a float needs no shift, if its term is smaller by so many bits.

        The last would reach the sign, and so is shifted. It then needs no mask.
        """
        return hl.u32(hl.select(phase < self.phases - 1, phase * self.problem.bits, 0))


@dataclass(frozen=True)
class Products:
    value: hl.Expr
    terms: hl.RDom
    """The unit, the phase and the word."""
    pairs: hl.Func | None = None
    """The sums in int16, if there are any. Indexed `[half, j, i, run, block]`."""
    runs: hl.RDom | None = None
    """The half and the run, over which a block then adds them up."""


@dataclass(frozen=True)
class Staged:
    terms: hl.Func
    """The data as it is multiplied, by `[unit, phase, i]`. The units count on along K."""
    totals: hl.Func
    """Its sum over a block, which the zero point multiplies. Indexed `[block, i]`."""
    numbers: hl.Func
    """The data in whole blocks, after any rounding. Indexed `[k, i]`."""
    tops: hl.Func | None
    """The largest magnitude in each block, if they are rounded."""
    steps: hl.Func | None
    """Then also each block's step, and its reciprocal."""
