"""The tuning log: JSON Lines that are only ever appended, and only ever read as data.

Format 1 is frozen, but for new keys that a reader may ignore. A "trial" is one candidate's time,
and lets a search resume. A "best" is the winner of a final, and is all that calls and builds use.
"""

import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import platformdirs

from hlprims.engine import cache, records
from hlprims.problems import notation
from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.runtime import cpu
from hlprims.runtime.threads import get_num_threads
from hlprims.schedules.knobs import Knobs
from hlprims.schedules.targets import Target

FORMAT = 1
MAX_BYTES = 256 << 20
MAX_LINE = 64 << 10
MAX_WARNINGS = 5


@dataclass(frozen=True)
class Key:
    """What must be the same for one timing to say anything about another."""

    op: str
    problem: str
    dynamic: str
    target: str
    cpu: str
    threads: int

    @classmethod
    def of(cls, op: str, problem: Problem, target: Target) -> Self:
        sizes = " ".join(sorted({label for label in problem.dynamic if not label.endswith("mb")}))
        isa = target.serving(problem).name
        return cls(op, str(problem), sizes, isa, cpu.model(), get_num_threads())


@dataclass(frozen=True)
class Entry:
    kind: str
    key: Key
    algorithm: str
    schedule: str
    """The name of the knobs' class."""
    knobs: Mapping[str, Any]
    seconds: float | None = None
    default_seconds: float | None = None
    """The default rule's, timed in alternation with it."""
    among: str = "auto"
    """The algorithm to which the search was held."""
    error: str = ""
    cold: bool = False
    """Whether the weights came from memory at each call."""

    def __post_init__(self) -> None:
        one_of("kind", self.kind, ("trial", "best"))
        for time in (self.seconds, self.default_seconds):
            if time is not None and not 1e-12 < time < 1e12:
                raise ValueError(f"{time} seconds is no time")

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds if self.seconds and self.default_seconds else 0

    def table(self) -> dict[str, Any]:
        own = {name: value for name, value in asdict(self).items() if name != "cold" or value}
        return {"kind": self.kind, **own.pop("key"), **own}

    def restored(self, kind: type[Knobs], problem: Problem, target: Target) -> Knobs:
        """Return the knobs, checked. One that is newer than the entry takes its default."""
        known = {knob.name: knob for knob in fields(kind)}
        values = dict(self.knobs)
        if gone := sorted(values.keys() - known.keys()):
            raise ValueError(f"{self.schedule} has no knob {gone[0]!r}")
        for name in known.keys() - values.keys():
            if known[name].default is MISSING:
                values[name] = getattr(kind.default(problem, target), name)
        knobs = kind(**values)
        knobs.check(problem, target)
        return knobs


def location() -> Path:
    """Tuning takes too long to be kept in a cache, unless the user has named the cache's folder."""
    if given := os.environ.get("HLPRIMS_TUNING_LOG"):
        return Path(given).expanduser().absolute()
    return cache.root(platformdirs.user_data_dir) / "tuning.jsonl"


def winners(path: Path, op: str, problem: Problem, target: Target) -> list[Entry]:
    """Return the winners of a problem's finals, the latest first. A log never fails a call."""
    try:
        status = path.stat()
    except OSError:
        return []
    index = _index(path, (status.st_ino, status.st_mtime_ns, status.st_size))
    return index.get(Key.of(op, problem, target), [])[::-1] if index else []


def read(path: Path, trials: bool = True) -> Iterator[Entry]:
    """Yield the entries, and warn of lines that are none. Trials can be left unparsed."""
    if not path.is_file():
        return
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES >> 20} MiB limit of a tuning log")
    skipped = 0
    with path.open("rb") as file:
        if b"\0" in file.peek(4)[:4]:
            raise ValueError(f"{path} is not a tuning log, which must be saved as UTF-8")
        for number, line in enumerate(file, 1):
            is_trial = b'"kind": "trial"' in line and line.rstrip().endswith(b"}")
            if line.isspace() or (is_trial and not trials):
                continue
            try:
                yield _parse(line)
            except (TypeError, ValueError) as error:
                skipped += 1
                if skipped <= MAX_WARNINGS:
                    warnings.warn(f"{path}, line {number} is skipped: {error}", stacklevel=1)


def check_writable(path: Path) -> None:
    """Fail now, and not after a search. Never append to a file that holds something else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        start = file.read(MAX_LINE).decode("utf-8-sig", "replace").lstrip()
    first = start.partition("\n")[0].rstrip()
    if not ('{"format"'.startswith(first) or (first[0] == "{" and '"format"' in first)):
        raise ValueError(f"{path} is not a tuning log in UTF-8, so nothing is added to it")


def append(path: Path, entry: Entry) -> None:
    """Add a line with one write, so that the lines of several tuners do not mix."""
    with path.open("a+b", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        line = b"\n" * torn + json.dumps({"format": FORMAT, **entry.table()}).encode() + b"\n"
        if file.write(line) != len(line):
            raise OSError(f"{path} could not be written: its disk is full")


@functools.lru_cache(maxsize=2)
def _index(path: Path, _version: tuple[int, ...]) -> dict[Key, list[Entry]]:
    index: dict[Key, list[Entry]] = {}
    try:
        for entry in read(path, trials=False):
            if entry.kind == "best":
                index.setdefault(entry.key, []).append(entry)
    except (OSError, ValueError) as error:
        warnings.warn(f"the tuning log is ignored: {error}", stacklevel=1)
    return index


def _parse(line: bytes) -> Entry:
    if len(line) > MAX_LINE:
        raise ValueError(f"it is longer than {MAX_LINE >> 10} KiB")
    try:
        table = json.loads(line)
    except (RecursionError, ValueError):
        raise ValueError("it is torn, or is not JSON") from None
    version = records.checked(table, dict).get("format")
    if records.checked(version, int, "format") > FORMAT:
        raise ValueError(f"its format is {version}, and this hlprims reads {FORMAT}; upgrade it")
    key = records.checked(table, Key)
    key = replace(key, problem=notation.with_strides_spelled_out(key.problem))
    entry: Entry = records.checked(table | {"key": key}, Entry)
    return entry
