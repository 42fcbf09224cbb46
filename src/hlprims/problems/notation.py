"""Problems as text, in the notation of oneDNN's benchdnn and verbose log."""

import codecs
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hlprims.problems.checks import whole
from hlprims.problems.window import AXIS_NAMES, Axis, Window, names

MAX_TEXT = 1000
MAX_FILE_BYTES = 16 << 20
WINDOW_KEYS = tuple(kind + axis for kind in "ioksdp" for axis in AXIS_NAMES)

_ENTRY = re.compile(r"([a-z]+)(-?[0-9]+)_*")
_NAME = re.compile(r"_*n(?:\"(.*)\"|(.+))$", re.IGNORECASE)


@dataclass(frozen=True)
class Layer:
    """A problem string, apart from the name and repeat count that may end it."""

    text: str
    name: str
    repeats: int = 1

    @classmethod
    def parse(cls, line: str) -> "Layer":
        line = line.strip()
        if len(line) > MAX_TEXT:
            raise ValueError(f"a problem is at most {MAX_TEXT} characters long, not {len(line)}")
        # No key holds an n, so the first one starts the name. A shell may have eaten its quotes.
        found = _NAME.search(line)
        if not found:
            return cls(line.lower(), line)
        text, name = line[: found.start()].lower(), found[1] or found[2] or ""
        counted = re.fullmatch(r"(.*)\*([0-9]+)", name)
        return cls(text, counted[1], int(counted[2])) if counted else cls(text, name or text)


def read_batch(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each problem in a file with its line number. `#` starts a comment."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_FILE_BYTES >> 20} MiB limit")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only names and comments can hold other than ASCII, so a wrong guess cannot change a problem.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        code = re.match(r'(?:[^#"]|"[^"]*"|")*', line)
        if code and code[0].strip():
            yield number, code[0].strip()


def parse_entries(text: str, keys: Collection[str], required: Collection[str]) -> dict[str, int]:
    """Split "mb1ic64..." into its numbers."""
    entries: dict[str, int] = {}
    position = len(text) - len(text.lstrip("_"))
    while position < len(text):
        entry = _ENTRY.match(text, position)
        if not entry:
            raise ValueError(f"expected a key and a number, such as ic64, at {text[position:]!r}")
        key = entry[1]
        if key not in keys:
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(keys)}")
        if key in entries:
            raise ValueError(f"{key} is given twice")
        may_be_zero = key == "mb" or (key in WINDOW_KEYS and key[0] in "dp")
        entries[key] = whole(key, int(entry[2]), 0 if may_be_zero else 1)
        position = entry.end()
    if missing := [key for key in required if key not in entries]:
        raise ValueError(f"{missing[0]} is missing")
    return entries


def parse_window(entries: dict[str, int]) -> Window:
    """Read the axes. An entry that is left out repeats that of the axis before."""
    axes: list[Axis] = []
    last: dict[str, int] = {}
    for name in AXIS_NAMES:
        given = {kind: entries[kind + name] for kind in "ioksdp" if kind + name in entries}
        # The output size and the pad each follow from the other, if the axis differs at all.
        if given.items() - last.items():
            last.pop("p" if "o" in given else "o", None)
        if last := last | given:
            axes.append(_parse_axis(name, last))
    if not axes:
        raise ValueError("the input size is missing; give iw, ih or id")
    return tuple(axes)


def _parse_axis(name: str, given: dict[str, int]) -> Axis:
    for kind in "ik":
        if kind not in given:
            raise ValueError(f"{kind}{name} is missing")
    axis = Axis(given["i"], given["k"], given.get("s", 1), given.get("d", 0) + 1)
    if "o" not in given:
        return replace(axis, before=given.get("p", 0), after=given.get("p", 0))
    total = axis.reach(given["o"]) - axis.size
    before = given.get("p", int(total / 2))
    if before < 0:
        raise ValueError(f"o{name}{given['o']} implies a negative p{name}; give p{name}0")
    # A negative trailing pad leaves input unread. Keep it only where it changes the output size.
    even = replace(axis, before=before, after=before)
    return even if even.out == given["o"] else replace(even, after=total - before)


def format_window(window: Window) -> str:
    """Write the axes so that `parse_window` reads the same geometry back."""
    parts = []
    stride = dilation = 1
    for axis, name in zip(window, names(window), strict=True):
        parts.append(
            f"i{name}{axis.size}o{name}{axis.out}k{name}{axis.kernel}"
            + f"s{name}{axis.stride}" * (axis.stride != stride)
            + f"d{name}{axis.dilation - 1}" * (axis.dilation != dilation)
            + f"p{name}{axis.before}"
        )
        stride, dilation = axis.stride, axis.dilation
    return parts[0] if len(set(window)) == 1 else "_".join(parts)
