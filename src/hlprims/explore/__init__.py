"""Change a schedule, and see whether it is right, how fast it is and why."""

from hlprims.explore.autoschedulers import autoscheduler
from hlprims.explore.facts import algorithm_of, machine
from hlprims.explore.plots import bars, heatmap, roofline
from hlprims.explore.results import Code, Result, Results
from hlprims.explore.subjects import knobs_of, problem
from hlprims.explore.trying import attempt, compare, sweep
from hlprims.explore.tuned import Candidate, Tuned
from hlprims.explore.tuning import read_log, tune
from hlprims.measure.trial import WrongResultError

__all__ = [
    "Candidate",
    "Code",
    "Result",
    "Results",
    "Tuned",
    "WrongResultError",
    "algorithm_of",
    "attempt",
    "autoscheduler",
    "bars",
    "compare",
    "heatmap",
    "knobs_of",
    "machine",
    "problem",
    "read_log",
    "roofline",
    "sweep",
    "tune",
]
