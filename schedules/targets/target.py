"""What a schedule may know about a machine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SourceBlocking:
    """The numbers in oneDNN's kernels. A pair is pixels along ow by blocks of channels."""

    channel_block: int
    conv: tuple[int, int]


@dataclass(frozen=True)
class Target:
    name: str
    features: str
    """Halide's target string. Every feature is spelled out, since it implies none."""
    lanes: int
    """float32 numbers in a vector."""
    registers: int
    fma: bool
    l1_bytes: int
    l2_bytes: int
    """The smallest caches that are usual. A call replaces both with those of its CPU."""
    source: SourceBlocking = field(repr=False)

    @property
    def chains(self) -> int:
        """The independent sums that keep two arithmetic ports busy through four cycles' latency,
        with one to spare."""
        return 9
