"""Reads the innermost loops of a kernel's x86 assembly."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_LABEL = re.compile(r"(\.LBB\w+):")
_MULTIPLY = re.compile(r"v?(fn?m(add|sub)\d+|mul)p[sd]|v?pmaddwd|vpdp(wss|bus)d|vdpbf16ps")
_FMA = re.compile(r"vfn?m(add|sub)\d+[ps][sd]|vpdp(wss|bus)d|vdpbf16ps")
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
    def fmas(self) -> int:
        """The fused multiply-adds, scalar ones included."""
        return sum(bool(_FMA.fullmatch(line.split()[0])) for line in self.instructions)

    @property
    def loads(self) -> int:
        """The instructions that read memory into vector arithmetic or a vector register."""
        operands = (line.partition("#")[0] for line in self.instructions)
        return sum(bool(re.search(r"\)[^,]*,.*%[xyz]mm", text)) for text in operands)

    @property
    def stores(self) -> int:
        """The instructions that write a vector to memory, spills apart."""
        kept = (line for line in self.instructions if "Spill" not in line)
        return sum(bool(re.search(r"%[xyz]mm\d+, [^%]*\(", line)) for line in kept)

    @property
    def registers(self) -> int:
        """The vector registers that it names."""
        return len({number for line in self.instructions for _, number in _VECTOR.findall(line)})

    @property
    def widths(self) -> set[int]:
        """The bits in the vectors that are multiplied."""
        return {_BITS[kind] for line in self.multiplies for kind, _ in _VECTOR.findall(line)}

    @property
    def spills(self) -> int:
        """The vector instructions that reach for a register's copy on the stack."""
        return spills(str(self))


def spills(assembly: str) -> int:
    """Count the spills in any code. Those around an inner loop may cost as much as its own."""
    lines = assembly.splitlines()
    return sum(bool(_VECTOR.search(line) and re.search("Spill|Reload", line)) for line in lines)


def inner_loops(assembly: str) -> list[InnerLoop]:
    """Return the loops, those with the most multiplications first."""
    loops = [block for block, repeats, _ in _blocks(assembly) if repeats]
    return sorted(loops, key=lambda loop: -len(loop.multiplies))


def hottest(assembly: str) -> InnerLoop:
    """Guess which stretch without a branch takes the time: a deep one, dense with arithmetic."""

    def heat(found: tuple[InnerLoop, bool, int]) -> float:
        block, repeats, depth = found
        products = max(len(block.multiplies), block.fmas)
        work = products + sum(bool(_VECTOR.search(line)) for line in block.instructions) / 8
        # Past a register tile's worth, length says nothing: Winograd's transforms are the longest.
        density = work / len(block.instructions)
        # A loop that stores nothing is a reduction, which runs once for each term of a result.
        repetitions = 1 if not repeats else 4 if block.stores else 32
        return min(work, 64) * density**3 * (1 + depth) * repetitions

    return max(_blocks(assembly), key=heat, default=(InnerLoop(()), False, 0))[0]


def _blocks(assembly: str) -> Iterator[tuple[InnerLoop, bool, int]]:
    """Yield each basic block, whether it jumps back to its own start, and its depth in loops.

    The loops of a stage that is named a fallback seldom run, and are left out.
    """
    label, depth, is_rare = "", 0, False
    body: list[str] = []
    for line in assembly.splitlines():
        if start := _LABEL.match(line):
            if body:
                yield InnerLoop(tuple(body)), False, depth
            label, depth, body = start[1], 0, []
            is_rare = "for_fallback_" in line
        if noted := re.search(r"Depth=(\d+)", line):
            depth = max(depth, int(noted[1]))
        elif re.match(r"\t[a-z]", line) and not is_rare:
            body.append(" ".join(line.split()))
            if line.startswith(("\tj", "\tret")):
                yield InnerLoop(tuple(body)), line.split()[1:2] == [label], depth
                label, body = "", []
