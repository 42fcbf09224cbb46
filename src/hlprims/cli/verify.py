"""Check kernels against the NumPy reference."""

import argparse

from hlprims.cli import problems
from hlprims.cli.display import print_table
from hlprims.engine.progress import progress
from hlprims.measure.trial import Trial, WrongResultError


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_primitives(parser, lambda *_: None)


def run(arguments: argparse.Namespace) -> int:
    cases = problems.read_cases(arguments)
    problems.compile_cases(cases)
    rows, failed = [], 0
    for case in progress(cases, len(cases), "Checking"):
        trial = Trial(case.recipe)
        try:
            error = trial.check()
            verdict = f"within {error:.1e}" if error else "exact"
        except WrongResultError as wrong:
            verdict, failed = f"WRONG: {wrong}", failed + 1
        job = trial.job
        rows.append([str(case.layer), str(trial.problem), job.algorithm, job.target.name, verdict])
    print_table(["name", "problem", "algorithm", "target", "result"], rows)
    print(f"{len(cases) - failed} right, {failed} wrong")
    return 1 if failed else 0
