"""What a target's file states: its machine, and its schedule of every primitive.

The loop nests are shared. A rule picks among the numbers here by the problem's sizes, and asks
nothing else of a target.
"""

from dataclasses import dataclass, field, replace
from typing import TypeAlias

from hlprims.problems.gemm import Gemm as GemmProblem
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import CHANNEL_BLOCKS
from hlprims.problems.types import FACTORS, MAX_QUANTIZED_TERMS, Factors
from hlprims.schedules.targets.architectures import Architecture

Tiles: TypeAlias = tuple[tuple[int, int], ...]
"""The largest tiles of the micro-kernel, as broadcasts by vectors. A rule may take fewer
broadcasts, to suit the length of a row."""


@dataclass(frozen=True)
class Conv:
    """Direct convolution, forward and to the data."""

    tiles: Tiles
    """Pixels along ow, which are unrolled, by vectors of output channels."""
    unroll: int
    """The most input channels in an iteration of the inner loop."""
    planar_tiles: Tiles
    """For plain data: output channels by vectors along ow."""


@dataclass(frozen=True)
class ConvWeights:
    tiles: Tiles
    """Channels of one side by vectors of the other."""


@dataclass(frozen=True)
class Winograd:
    tiles: Tiles
    """Patches by vectors of output channels."""
    unroll: int
    filter_cost: float = 3.5
    """The time to transform a vector of weights for one point, in the unit of `cost`."""


@dataclass(frozen=True)
class Depthwise:
    """No operand is shared between vectors, so this is no outer product."""

    pixels: int
    """The most outputs that are unrolled along a row."""
    planar_rows: tuple[int, int]
    """For plain data, the most down a column: with a loop over kw, and with kw unrolled."""
    registers: tuple[int, int]
    """Those left for sums and operands: forward with up to three taps in a row, and otherwise."""
    gradient_pixels: int
    """For the weights' gradient, the most pixels in an iteration."""
    unrolled_taps: int
    """A kernel of up to so many taps is unrolled both ways."""


@dataclass(frozen=True)
class Gemm:
    tiles: Tiles
    """Rows by vectors of columns."""
    unroll: int
    dots: Tiles
    """Dot products along K: lines of the longer side by lines of the shorter."""


@dataclass(frozen=True)
class Pool:
    pixels: int
    """The most outputs along a row that share their loads."""


@dataclass(frozen=True)
class Roi:
    vectors: int


@dataclass(frozen=True)
class Attention:
    tiles: Tiles
    """Keys, or the numbers of a value, by vectors of queries."""
    row_vectors: int
    """For a single query: the keys whose dot products run together, and the vectors of a sum."""


@dataclass(frozen=True)
class Streams:
    """Elementwise chains, resizing and reductions, which use each number once or twice."""

    vectors: int
    """Those that go through a chain side by side."""
    sums: int
    """The vectors in which a row is added up."""


@dataclass(frozen=True)
class Source:
    """The blocking of the kernels that we re-express, whose layout has the target's `block`."""

    conv: Tiles
    """Pixels by blocks of channels."""
    conv_weights_inputs: int
    """Input channels in a step, for a kernel that is three wide."""
    depthwise: tuple[int, int]
    """Pixels by blocks of channels."""
    max_pool: tuple[int, int, int]
    """Pixels: in inference, with indices, and backward."""
    avg_pool: tuple[int, int]
    """Pixels: forward and backward."""
    roi_blocks: int
    bfloat16_fewer: int = 0
    """The pixels that pooling gives up to convert bfloat16 without an instruction for it."""


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Architecture = field(repr=False)
    features: str
    """Halide's target string. Every feature is spelled out, since it implies none."""
    cpu_features: frozenset[str] = field(repr=False)
    """All that LLVM may then use, by the names in `runtime.cpu`."""
    lanes: int
    """float32 numbers in a vector."""
    registers: int
    fused_packs: tuple[int, ...]
    """The packs for which one instruction both multiplies and adds. That of float32 is 1."""
    l1_bytes: int
    l2_bytes: int
    """The smallest caches that are usual. A call replaces both with those of its CPU."""
    broadcast_cost: float
    """The arithmetic that a broadcast displaces, in the unit of `cost`."""
    l2_fetch: float
    l3_fetch: float
    memory_fetch: float
    """The time to stream a vector from each. In a network, weights come from memory."""
    chains: int
    """The independent sums that keep the arithmetic busy through its latency."""

    # A kernel is known by the knobs that these led to, so they are no part of its key.
    conv: Conv = field(repr=False)
    conv_weights: ConvWeights = field(repr=False)
    winograd: Winograd = field(repr=False)
    depthwise: Depthwise = field(repr=False)
    gemm: Gemm = field(repr=False)
    pool: Pool = field(repr=False)
    roi: Roi = field(repr=False)
    attention: Attention = field(repr=False)
    streams: Streams = field(repr=False)
    source: Source | None = field(default=None, repr=False)

    base: "Target | None" = field(default=None, repr=False)
    own_types: tuple[str, ...] = ()
    """A target that only adds instructions for these types leaves all others to its `base`."""
    wins_on: tuple[str, ...] = field(default=(), repr=False)
    """On a CPU that lacks these features it is slower than its `base`, and runs only if named."""
    avoids_sse4a: bool = False
    """Whether `features` allow AMD's own instructions, though the target's CPUs may lack them."""

    def serving(self, problem: Problem) -> "Target":
        """Return the target whose kernel this one runs for the problem."""
        problem = self.as_run(problem)
        is_own = any((problem.rounded_to or t.dtype) in self.own_types for t in problem.factors)
        if is_own or not self.base:
            return self
        machine = {name: getattr(self, name) for name in ("l1_bytes", "l2_bytes", "memory_fetch")}
        return replace(self.base, **machine).serving(problem)

    def rounds_to_bytes(self, problem: Problem) -> bool:
        """Without a dot product of bytes, int16 is as fast. A long sum of bytes could overflow."""
        if not (problem.rounded_to == "int8" and isinstance(problem, GemmProblem)):
            return False
        is_short = "k" not in problem.dynamic and problem.k <= MAX_QUANTIZED_TERMS
        return 4 in self.fused_packs and is_short

    def as_run(self, problem: Problem) -> Problem:
        """Return the problem without a precision that would be no faster than float32."""
        if not problem.rounded_to or self.terms_apart(2) == 1 or self.rounds_to_bytes(problem):
            return problem
        return replace(problem, precision="float32")  # type: ignore[call-arg]

    def source_blocking(self) -> Source:
        if not self.source:
            raise ValueError(f'{self.name} has no source kernels; leave out schedule="source"')
        return self.source

    @property
    def bases(self) -> tuple[str, ...]:
        return (self.base.name, *self.base.bases) if self.base else ()

    @property
    def block(self) -> int:
        """The channels in a block of the narrowest blocked layout that fills a vector."""
        return min(size for size in CHANNEL_BLOCKS.values() if size >= self.lanes)

    @property
    def byte_factors(self) -> Factors:
        return FACTORS["int8"]._replace(byte_data=self.architecture.byte_data)

    @property
    def fma(self) -> bool:
        return 1 in self.fused_packs

    def terms_apart(self, pack: int) -> int:
        """Count the multiply-adds of a pack. Without a dot product, each term has its own."""
        return 1 if pack in self.fused_packs or self.architecture.multiplies_pairs else pack

    def spare_registers(self, pack: int = 1) -> int:
        """A product that is not fused with its sum needs a register, and a packed one two."""
        return 0 if pack in self.fused_packs else min(pack, 2)
