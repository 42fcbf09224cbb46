"""What a search found, and the candidates that it tried."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from hlprims.engine.tuning_log import Entry
from hlprims.schedules.custom import CustomSchedule
from hlprims.schedules.knobs import Knobs


@dataclass(frozen=True)
class Candidate:
    """One trial, timed in alternation with the default."""

    knobs: Knobs
    changes: str
    seconds: float | None
    speedup: float
    """Over the default, or 0 if it failed."""
    error: str
    at: float
    """The seconds into the search at which it ended."""

    @classmethod
    def of(cls, knobs: Knobs, default: Knobs, entry: Entry, at: float) -> Self:
        return cls(knobs, _changes(knobs, default), entry.seconds, entry.speedup, entry.error, at)

    def __repr__(self) -> str:
        outcome = f"{self.seconds * 1e6:.1f} us ({self.speedup:.2f}x)" if self.seconds else "failed"
        return f"at {self.at:.1f} s: {outcome} with {self.changes}" + f": {self.error}" * bool(
            self.error
        )


@dataclass(frozen=True)
class Tuned:
    """The winner of a search, which is where it started unless something is clearly faster."""

    schedule: Knobs | CustomSchedule
    algorithm: str
    seconds: float
    default: Knobs
    default_seconds: float
    tried: int
    """Candidates in this run, of which some may have failed."""
    failed: int
    resumed: int
    """Candidates that the log already held."""
    trials: tuple[Candidate, ...] = ()
    """Those of this run, in order."""
    stopped_by: str = "budget"
    """Or "search", if no candidate was left."""
    elapsed: float = 0

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds

    @property
    def changes(self) -> str:
        """The knobs that differ from the default's."""
        return _changes(getattr(self.schedule, "knobs", self.schedule), self.default)

    def __repr__(self) -> str:
        return (
            f"{self.default_seconds * 1e6:.1f} -> {self.seconds * 1e6:.1f} us ({self.speedup:.2f}x)"
            f" with {self.algorithm}, after {self.tried} candidates ({self.failed} failed, and "
            f"{self.resumed} more from the log) in {self.elapsed:.1f} s, when the "
            f"{self.stopped_by} ran out; changes: {self.changes}"
        )


def _changes(knobs: Any, default: Knobs) -> str:
    if type(knobs) is not type(default):
        return str(knobs)
    before, after = asdict(default), asdict(knobs)
    changed = (f"{k} {before[k]} -> {after[k]}" for k in after if after[k] != before[k])
    return ", ".join(changed) or "none"
