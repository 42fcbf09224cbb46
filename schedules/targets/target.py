"""What a schedule may know about a machine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SourceBlocking:
    """The numbers in oneDNN's kernels. A pair is pixels along ow by blocks of channels."""

    channel_block: int
    conv: tuple[int, int]
    """Forward, and backward data."""
    conv_weights_inputs: int
    """Backward weights: input channels per step, for a kernel three wide."""
    depthwise: tuple[int, int]
    """Forward, and backward data."""
    max_pool: tuple[int, int, int]
    """Pixels: in inference, with indices, and backward."""
    avg_pool: tuple[int, int]
    """Pixels: forward and backward."""
    bfloat16_pool_fewer: int
    """The pixels given up to convert bfloat16 without an instruction for it."""
    roi_pool: int
    """Blocks of channels."""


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
