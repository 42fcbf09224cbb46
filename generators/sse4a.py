"""Takes AMD's own shuffles out of a kernel that must also run on Intel's CPUs.

Halide has dot products only for targets that it compiles as Zen 4, and LLVM then moves a few bytes
by SSE4A wherever it can. Each such instruction becomes a byte shuffle that all those CPUs have.
"""

import re

_INSTRUCTION = re.compile(
    r"^\t(?:extrq|insertq)\t\$(\d+), \$(\d+), (?:(%xmm\d+), )?(%xmm\d+).*$", re.MULTILINE
)
_ANY = re.compile(r"^\t(extrq|insertq|movnts[sd])\b", re.MULTILINE)
_ZERO = 0x80


def removed(assembly: str) -> str:
    assembly = _INSTRUCTION.sub(_as_shuffle, assembly)
    if left := _ANY.search(assembly):
        raise RuntimeError(f"the kernel uses {left[1]}, which only AMD's CPUs have")
    return assembly


def _as_shuffle(found: re.Match[str]) -> str:
    """Both leave the upper half of their result undefined, so a second operand can wait there."""
    first, bits, source, result = int(found[1]), int(found[2]) or 64, found[3], found[4]
    if first % 8 or bits % 8:
        return found[0]
    field = range(first // 8, (first + bits) // 8)
    if source:
        order = [8 + field.index(byte) if byte in field else byte for byte in range(8)]
    else:
        order = list(field)
    lines = [
        ".pushsection .rodata",
        f"1: .byte {', '.join(map(str, order + [_ZERO] * (16 - len(order))))}",
        ".popsection",
        *[f"vpunpcklqdq\t{source}, {result}, {result}"] * bool(source),
        f"vpshufb\t1b(%rip), {result}, {result}",
    ]
    return "\n".join(f"\t{line}" for line in lines)
