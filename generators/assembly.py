"""Reads the innermost loops of a kernel's x86 assembly."""

import re
from dataclasses import dataclass

_LABEL = re.compile(r"(\.LBB\w+):")
_MULTIPLY = re.compile(r"v?(fn?m(add|sub)\d+|mul)p[sd]|v?pmaddwd|vpdpwssd")
_VECTOR = re.compile(r"%([xyz])mm(\d+)")
_BITS = {"x": 128, "y": 256, "z": 512}


@dataclass(frozen=True)
class InnerLoop:
    """A loop whose body has no branch."""

    instructions: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.instructions)

    @property
    def multiplies(self) -> list[str]:
        """The vector multiplications, fused or not."""
        return [line for line in self.instructions if _MULTIPLY.fullmatch(line.split()[0])]

    @property
    def widths(self) -> set[int]:
        """The bits in the vectors that are multiplied."""
        return {_BITS[kind] for line in self.multiplies for kind, _ in _VECTOR.findall(line)}

    @property
    def spills(self) -> int:
        """The vector instructions that reach for a register's copy on the stack."""
        return sum(
            bool(_VECTOR.search(s) and re.search("Spill|Reload", s)) for s in self.instructions
        )


def inner_loops(assembly: str) -> list[InnerLoop]:
    """Return the loops, those with the most multiplications first."""
    loops: list[InnerLoop] = []
    label = None
    body: list[str] = []
    for line in assembly.splitlines():
        if start := _LABEL.match(line):
            label, body = start[1], []
        elif label and re.match(r"\t[a-z]", line):
            body.append(" ".join(line.split()))
            if line.startswith("\tj"):
                loops += [InnerLoop(tuple(body))] * (line.split()[1] == label)
                label = None
    return sorted(loops, key=lambda loop: -len(loop.multiplies))
