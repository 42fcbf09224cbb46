"""Problems as text, in the notation of oneDNN's benchdnn and verbose log."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from hlprims.problems.checks import whole
from hlprims.problems.window import AXIS_NAMES, Axis, Window, names

MAX_TEXT = 4000
WINDOW_KEYS = tuple(kind + axis for kind in "ioksdp" for axis in AXIS_NAMES)
VERBOSE = re.compile(r"\b(?:onednn|dnnl|mkldnn)_verbose,", re.IGNORECASE)
"""What starts a line of oneDNN's verbose log."""

_ENTRY = re.compile(r"([a-z]+)(-?[0-9]+)_*")


@dataclass(frozen=True)
class Layer:
    """A problem string, apart from the name and repeat count that may end it."""

    text: str
    name: str
    repeats: int = 1

    @classmethod
    def parse(cls, line: str) -> "Layer":
        """Read a problem, or the one in a line of the verbose log."""
        line = line.strip()
        if len(line) > MAX_TEXT:
            raise ValueError(f"a problem is at most {MAX_TEXT} characters long, not {len(line)}")
        if VERBOSE.search(line):
            line = _logged_problem(line)
        line, repeats = _counted(line)
        # No key holds an n, so the first one starts the name. A shell may have eaten its quotes.
        text, *named = re.split("[nN]", line, maxsplit=1)
        name = "".join(named)
        if name.count('"') % 2:
            raise ValueError(f"the name {name!r} lacks a quote")
        text = text.rstrip("_")
        return cls(text.lower(), name.replace('"', "") or text, repeats)

    def __str__(self) -> str:
        return f"{self.name}*{self.repeats}" if self.repeats > 1 else self.name


def _counted(line: str) -> tuple[str, int]:
    """Take the repeat count off a problem. It may stand inside the name's quotes or after them."""
    before, star, after = line.partition("*")
    if not star:
        return line, 1
    count = re.fullmatch(r'\s*([0-9]+)\s*("?)', after)
    if not count:
        raise ValueError(f"a * must be followed by a repeat count and no more, not by {after!r}")
    return before.rstrip() + count[2], whole("the repeat count", int(count[1]), 1)


def _logged_problem(line: str) -> str:
    """The problem is the last field before the time. Old logs give a product's result too."""
    *_, problem = re.sub(r",[0-9.e+-]*$", "", line).split(",")
    return ":".join(problem.split(":")[:2])


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+(x[1-9][0-9]*)*", text):
        raise ValueError("expected a shape such as 1x64x56x56")
    return tuple(map(int, text.split("x")))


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
        may_be_zero = key == "mb" or (key in WINDOW_KEYS and key[0] in "dp")
        entries[key] = whole(key, int(entry[2]), 0 if may_be_zero else 1)
        position = entry.end()
    if missing := [key for key in required if key not in entries]:
        raise ValueError(f"{missing[0]} is missing")
    return entries


def parse_window(entries: dict[str, int]) -> Window:
    """Read the axes. One that has no entry of its own repeats the axis before it."""
    axes: list[Axis] = []
    last: dict[str, int] = {}
    for name in AXIS_NAMES:
        given = {kind: entries[kind + name] for kind in "ioksdp" if kind + name in entries}
        if "i" in given and "k" in given:
            last = {}
        elif given.items() - last.items():
            # oneDNN refuses an axis without its size or kernel, and we complete it from the one
            # before. Its output size and its pad each follow from the other.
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
            + f"s{name}{axis.stride}" * (max(axis.stride, stride) > 1)
            + f"d{name}{axis.dilation - 1}" * (max(axis.dilation, dilation) > 1)
            + f"p{name}{axis.before}"
        )
        stride, dilation = axis.stride, axis.dilation
    return parts[0] if len(set(window)) == 1 else "_".join(parts)


def with_strides_spelled_out(text: str) -> str:
    """Restate what `format_window` wrote in 0.1.0, which left out a repeated stride or dilation."""
    carried = {"s": "", "d": ""}

    def restated(axis: re.Match[str]) -> str:
        for kind, plain in (("s", "1"), ("d", "0")):
            carried[kind] = axis[kind] or ("" if carried[kind] == plain else carried[kind])
        return axis[1] + "".join(f"{k}{axis[2]}{value}" for k, value in carried.items() if value)

    return re.sub(r"(k([dhw])\d+)(?:s\2(?P<s>\d+))?(?:d\2(?P<d>\d+))?", restated, text)
