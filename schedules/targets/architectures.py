"""What all the targets of one architecture share: its toolchain, and the form of its products."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    name: str
    """As `uname -m` prints it. Its cross tools are named such as `aarch64-linux-gnu-gcc`."""
    assembler_flags: tuple[str, ...]
    """They admit every instruction, since the compiler has already kept to the target's."""
    prefetches: tuple[str, str]
    """The instruction that Halide emits, which skips L2, and the one that fetches into L2."""
    byte_data: str
    """The type of the data that a dot product multiplies by signed weights."""
    multiplies_pairs: bool
    """Whether one instruction multiplies pairs of int16 and adds each pair up."""
    multiplies_by_lane: bool
    """Whether a product can take a factor from any one lane of a register."""


X86_64 = Architecture(
    name="x86_64",
    assembler_flags=(),
    prefetches=("\tprefetchnta", "\tprefetcht1"),
    byte_data="uint8",
    multiplies_pairs=True,
    multiplies_by_lane=False,
)

AARCH64 = Architecture(
    name="aarch64",
    assembler_flags=("-march=all",),
    prefetches=("\tprfm\tpldl1strm", "\tprfm\tpldl2keep"),
    byte_data="int8",
    multiplies_pairs=False,
    multiplies_by_lane=True,
)
