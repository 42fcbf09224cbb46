"""Reads the innermost loops of a kernel's assembly."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_LABEL = re.compile(r"(\.LBB\w+):")
_SPILL = re.compile("Spill|Reload")


@dataclass(frozen=True)
class Syntax:
    """An architecture's instructions, as LLVM prints them. Each pattern is sought in one line."""

    jump: str
    multiply: str
    """Of vectors, fused or not."""
    fma: str
    """Of vectors or of scalars."""
    load: str
    store: str
    register: str
    """A vector register. The pattern captures its number."""
    bits: tuple[tuple[str, int], ...]
    """How each width of vector is written."""


_X86_64 = Syntax(
    jump=r"^(j|ret)",
    multiply=r"^(v?(fn?m(add|sub)\d+|mul)p[sd]|v?pmaddwd|vpdp(wss|bus)d|vdpbf16ps) ",
    fma=r"^(vfn?m(add|sub)\d+[ps][sd]|vpdp(wss|bus)d|vdpbf16ps) ",
    load=r"^[^#]*\)[^,#]*,[^#]*%[xyz]mm",
    store=r"%[xyz]mm\d+, [^%]*\(",
    register=r"%[xyz]mm(\d+)",
    bits=(("%xmm", 128), ("%ymm", 256), ("%zmm", 512)),
)
_AARCH64 = Syntax(
    jump=r"^(br?|b\.\w+|[ct]bn?z|ret)( |$)",
    multiply=r"^(f?(ml[as]|mul)|[su](ml[as]l|mull)2?|[su]dot) v",
    fma=r"^(f?ml[as]|fn?m(add|sub)|[su]ml[as]l2?|[su]dot) ",
    load=r"^ld\w+ (\{|[bhsdq]\d)",
    store=r"^st\w+ (\{|[bhsdq]\d)",
    register=r"(?<= )[vbhsdq](\d+)\b",
    bits=((r"^\w+ v\d+\.(2s|4h|8b)", 64), (r"^\w+ v\d+\.(2d|4s|8h|16b)", 128)),
)


@dataclass(frozen=True)
class InnerLoop:
    """A loop whose body has no branch."""

    instructions: tuple[str, ...]
    syntax: Syntax = field(default=_X86_64, repr=False)

    def __str__(self) -> str:
        return "\n".join(self.instructions)

    def matching(self, pattern: str) -> list[str]:
        return [line for line in self.instructions if re.search(pattern, line)]

    @property
    def multiplies(self) -> list[str]:
        """The vector multiplications, fused or not."""
        return self.matching(self.syntax.multiply)

    @property
    def fmas(self) -> int:
        """The fused multiply-adds, scalar ones included."""
        return len(self.matching(self.syntax.fma))

    @property
    def loads(self) -> int:
        """The instructions that read memory into vector arithmetic or a vector register."""
        return len(self.matching(self.syntax.load))

    @property
    def stores(self) -> int:
        """The instructions that write a vector to memory, spills apart."""
        return sum("Spill" not in line for line in self.matching(self.syntax.store))

    @property
    def registers(self) -> int:
        """The vector registers that it names."""
        return len(set(re.findall(self.syntax.register, str(self))))

    @property
    def widths(self) -> set[int]:
        """The bits in the vectors that are multiplied."""
        lines = self.multiplies
        return {n for form, n in self.syntax.bits if any(re.search(form, each) for each in lines)}

    @property
    def spills(self) -> int:
        """The vector instructions that reach for a register's copy on the stack."""
        return sum(bool(_SPILL.search(line)) for line in self.matching(self.syntax.register))


def spills(assembly: str) -> int:
    """Count the spills in any code. Those around an inner loop may cost as much as its own."""
    lines = assembly.splitlines()
    if (syntax := _syntax_of(assembly)) is _AARCH64:
        # Its calling convention has a function save the low halves of eight registers.
        lines = [line for line in lines if not re.search(r"\td(8|9|1[0-5]), d\d+, \[sp", line)]
    return InnerLoop(tuple(" ".join(line.split()) for line in lines), syntax).spills


def inner_loops(assembly: str) -> list[InnerLoop]:
    """Return the loops, those with the most multiplications first."""
    loops = [block for block, repeats, _ in _blocks(assembly) if repeats]
    return sorted(loops, key=lambda loop: -len(loop.multiplies))


def hottest(assembly: str) -> InnerLoop:
    """Guess which stretch without a branch takes the time: a deep one, dense with arithmetic."""

    def heat(found: tuple[InnerLoop, bool, int]) -> float:
        block, repeats, depth = found
        products = max(len(block.multiplies), block.fmas)
        work = products + len(block.matching(block.syntax.register)) / 8
        # Past a register tile's worth, length says nothing: Winograd's transforms are the longest.
        density = work / len(block.instructions)
        # A loop that stores nothing is a reduction, which runs once for each term of a result.
        repetitions = 1 if not repeats else 4 if block.stores else 32
        return min(work, 64) * density**3 * (1 + depth) * repetitions

    return max(_blocks(assembly), key=heat, default=(InnerLoop(()), False, 0))[0]


def _syntax_of(assembly: str) -> Syntax:
    return _AARCH64 if "// -- Begin function" in assembly else _X86_64


def _blocks(assembly: str) -> Iterator[tuple[InnerLoop, bool, int]]:
    """Yield each basic block, whether it jumps back to its own start, and its depth in loops.

    The loops of a stage that is named a fallback seldom run, and are left out.
    """
    label, depth, is_rare, syntax = "", 0, False, _syntax_of(assembly)
    body: list[str] = []
    for line in assembly.splitlines():
        if start := _LABEL.match(line):
            if body:
                yield InnerLoop(tuple(body), syntax), False, depth
            label, depth, body = start[1], 0, []
            is_rare = "for_fallback_" in line
        if noted := re.search(r"Depth=(\d+)", line):
            depth = max(depth, int(noted[1]))
        elif re.match(r"\t[a-z]", line) and not is_rare:
            body.append(" ".join(line.split()))
            if re.search(syntax.jump, body[-1]):
                yield InnerLoop(tuple(body), syntax), label in line.split(), depth
                label, body = "", []
