"""Files of problems: benchdnn's batch files, and oneDNN's verbose logs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hlprims.engine import problem_text
from hlprims.engine.registry import PRIMITIVES
from hlprims.problems.notation import VERBOSE

MAX_BYTES = 16 << 20
"""For a file together with all that it includes."""
MAX_FILES = 10_000
MAX_PROBLEMS = 200_000
MAX_NESTING = 20

_LOGGED_KINDS = {"conv": "convolution", "pool": "pooling", "gemm": "matmul"}
"""oneDNN's name for each primitive whose name holds the key."""
_PROBLEM = re.compile(r"([a-z]{1,2}\d+_?){3}|[\dx]+:[\dx]+")
_WORD = re.compile(r'(?:[^\s#"]|"[^"]*"?)+|#.*')


class Line(NamedTuple):
    """A problem as it was written, or else what is wrong at that place."""

    place: str
    text: str = ""
    batch: int = 0
    """What --mb puts in place of the problem's own batch size, or 0."""
    error: str = ""


@dataclass
class Reader:
    """Reads the problems of one primitive. As in benchdnn, an option holds until --reset."""

    primitive: str
    ignored: dict[str, None] = field(default_factory=dict)
    """The options that were met and have no effect here, in order."""
    _batches: tuple[int, ...] = (0,)
    _bytes: int = 0
    _files: int = 0

    def read(self, path: Path) -> list[Line]:
        lines = []
        for line in self._lines(path, ()):
            lines.append(line)
            if len(lines) > MAX_PROBLEMS:
                raise ValueError(f"{path} holds more than the limit of {MAX_PROBLEMS} problems")
        return lines

    def _lines(self, path: Path, within: tuple[Path, ...]) -> Iterator[Line]:
        text = self._text(path)
        is_log = VERBOSE.search(text)
        for number, line in enumerate(text.splitlines(), 1):
            place = f"{path}, line {number}"
            if VERBOSE.search(line.partition("#")[0]):
                yield from [Line(place, line)] * self._ran_in(line)
                continue
            words = _WORD.findall(line.rstrip().removesuffix("\\"))
            for word in (
                words if is_log else problem_text.grouped(PRIMITIVES[self.primitive], words)
            ):
                if word.startswith("--batch="):
                    included = path.parent / word.removeprefix("--batch=")
                    yield from self._included(included, place, (*within, path.resolve()))
                elif word.startswith("--"):
                    yield from self._option(word, place)
                # A log also holds whatever else its program printed.
                elif not word.startswith("#") and (not is_log or _PROBLEM.match(word)):
                    yield from (Line(place, word, batch) for batch in self._batches)

    def _text(self, path: Path) -> str:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        self._bytes, self._files = self._bytes + len(data), self._files + 1
        if self._bytes > MAX_BYTES or self._files > MAX_FILES:
            raise ValueError(
                f"{path} is past the limit of {MAX_BYTES >> 20} MiB in {MAX_FILES} files"
            )
        # PowerShell redirects output as UTF-16. Only names and comments can hold other than ASCII.
        is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")

    def _ran_in(self, line: str) -> bool:
        """Whether a line of a log records a run of our kind of primitive."""
        fields = line.lower().split(",")
        kind = next((v for k, v in _LOGGED_KINDS.items() if k in self.primitive), None)
        return "exec" in fields and kind in fields

    def _included(self, path: Path, place: str, within: tuple[Path, ...]) -> Iterator[Line]:
        if "\0" in str(path) or not path.is_file():
            yield Line(place, error=f"there is no file {str(path)!r}")
        elif path.resolve() in within or len(within) > MAX_NESTING:
            yield Line(place, error=f"{path} includes itself, or is over {MAX_NESTING} files deep")
        else:
            yield from self._lines(path, within)

    def _option(self, word: str, place: str) -> Iterator[Line]:
        name, _, value = word.lower().partition("=")
        if name == "--reset":
            self._batches = (0,)
        elif name != "--mb":
            self.ignored[name] = None
        elif re.fullmatch(r"([0-9]{1,9}(,[0-9]{1,9})*)?", value):
            self._batches = tuple(map(int, (value or "0").split(",")))
        else:
            yield Line(place, error=f"expected batch sizes such as --mb=1,16, not {word!r}")
