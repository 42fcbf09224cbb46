"""What a target's file states: its machine, and its schedule of every primitive.

The loop nests are shared. A rule picks among the numbers here by the problem's sizes, and asks
nothing else of a target. `source` is always the blocking of the kernel that we re-express.
"""

from dataclasses import dataclass, field, replace
from typing import TypeAlias

from hlprims.problems.problem import Problem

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
    source: Tiles
    """Pixels by blocks of channels."""


@dataclass(frozen=True)
class ConvWeights:
    tiles: Tiles
    """Channels of one side by vectors of the other."""
    source_inputs: int
    """Input channels in a step, for a kernel that is three wide."""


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
    source: tuple[int, int]
    """Pixels by blocks of channels."""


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
    source_max: tuple[int, int, int]
    """Pixels: in inference, with indices, and backward."""
    source_avg: tuple[int, int]
    """Pixels: forward and backward."""
    source_bfloat16_fewer: int = 0
    """The pixels given up to convert bfloat16 without an instruction for it."""


@dataclass(frozen=True)
class Roi:
    vectors: int
    source_blocks: int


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
class Target:
    name: str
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
    source_block: int
    """The channels in a block of the source kernels' layout."""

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

    base: "Target | None" = field(default=None, repr=False)
    own_types: tuple[str, ...] = ()
    """A target that only adds instructions for these types leaves all others to its `base`."""
    wins_on: tuple[str, ...] = field(default=(), repr=False)
    """On a CPU that lacks these features it is slower than its `base`, and runs only if named."""
    avoids_sse4a: bool = False
    """Whether `features` allow AMD's own instructions, though the target's CPUs may lack them."""

    def serving(self, problem: Problem) -> "Target":
        """Return the target whose kernel this one runs for the problem."""
        is_own = any((problem.rounded_to or t.dtype) in self.own_types for t in problem.factors)
        if is_own or not self.base:
            return self
        machine = {name: getattr(self, name) for name in ("l1_bytes", "l2_bytes", "memory_fetch")}
        return replace(self.base, **machine).serving(problem)

    @property
    def bases(self) -> tuple[str, ...]:
        return (self.base.name, *self.base.bases) if self.base else ()

    @property
    def fma(self) -> bool:
        return 1 in self.fused_packs

    def spare_registers(self, pack: int = 1) -> int:
        """A product that is not fused with its sum needs a register, and a packed one two."""
        return 0 if pack in self.fused_packs else min(pack, 2)
