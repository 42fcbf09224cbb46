"""Makes Arm's products take a broadcast factor from one lane.

LLVM loads a broadcast for `sdot`, and some for `fmla`, by `ld1r`. That takes a turn of a vector
pipe to fill the lanes, so a tile of 6 x 4 would reach four fifths of the peak. Where only such
products read the register, it becomes a plain load into the first lane, and they read that.
"""

import re
from collections.abc import Mapping, Sequence

_BROADCAST = re.compile(r"\tld1r\t\{ v(\d+)\.4s \}, (\[\w+\](?:, #4)?)\s*(?://.*)?")
_PRODUCT = re.compile(r"\t(sdot|fmla)\t(v\d+\.4s), v(\d+)\.(\w+), v(\d+)\.\w+")
_LANES = {"sdot": "4b[0]", "fmla": "s[0]"}
_LOADED = re.compile(r"\t(?:ld1r|ldu?r|ldp)\t([^[]*)\[")
"""These replace the whole of each register that they name."""
_COMPUTED = re.compile(r"\t(?:movi?|dup|ext|f?add|f?sub|fmul|scvtf)\tv(\d+)\.\w+,(.*)")
"""So do these, with their first."""
_LOCAL_JUMP = re.compile(r"\t(b|b\.\w+|[ct]bn?z)\t.*?(\.LBB\w+)")


def by_lane(assembly: str) -> str:
    lines = assembly.split("\n")
    labels = {line.partition(":")[0]: at for at, line in enumerate(lines) if line[:4] == ".LBB"}
    for at, line in enumerate(lines):
        if load := _BROADCAST.fullmatch(line):
            products = _products(lines, at + 1, load[1])
            if products and _is_read_only_by(products, load[1], lines, at + 1, labels):
                lines[at] = f"\tldr\ts{load[1]}, {load[2]}"
                for place, product in products.items():
                    lines[place] = product
    return "\n".join(lines)


def _products(lines: Sequence[str], start: int, register: str) -> dict[int, str]:
    """Return, by lane, the products that read the register before the basic block ends."""
    found = {}
    for at in range(start, len(lines)):
        if lines[at].startswith((".L", "\tb")) or _LOCAL_JUMP.match(lines[at]):
            break
        if not _names(lines[at], register):
            continue
        product = _PRODUCT.fullmatch(lines[at])
        if not product or _names(product[2], register) or product[3] == product[5]:
            break
        name, sums, first, form, second = product.groups()
        other = second if first == register else first
        found[at] = f"\t{name}\t{sums}, v{other}.{form}, v{register}.{_LANES[name]}"
    return found


def _is_read_only_by(
    products: Mapping[int, str],
    register: str,
    lines: Sequence[str],
    start: int,
    labels: Mapping[str, int],
) -> bool:
    """Follow every path until the register is replaced. Whatever is not known counts as a read."""
    pending, seen = [start], set()
    while pending:
        at = pending.pop()
        while at not in seen and not _replaces(line := lines[at], register):
            seen.add(at)
            if line.startswith("\tbr\t") or (at not in products and _names(line, register)):
                return False
            if jump := _LOCAL_JUMP.match(line):
                pending.append(labels[jump[2]])
            # A call may read the registers that hold its arguments.
            if not jump and line.startswith(("\tb\t", "\tbl")) and int(register) < 8:
                return False
            if line.startswith(("\tb\t", "\tret", ".Lfunc_end")):
                break
            at += 1
    return True


def _names(text: str, register: str) -> bool:
    return bool(re.search(rf"(?<![\w.%])[vbhsdq]{register}\b", text.partition("//")[0]))


def _replaces(line: str, register: str) -> bool:
    if loaded := _LOADED.match(line):
        return _names(loaded[1], register)
    computed = _COMPUTED.match(line)
    return bool(computed and computed[1] == register and not _names(computed[2], register))
