"""Trained files, as shipped or after the usual tools, on one thread beside ONNX Runtime.

Both engines get each file as it is, with its sizes free. Our answer is checked before it is timed.
"""

import argparse
import importlib
import json
import os
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import real_cases
from real_cases import Case, onnx_runtime

import hlprims as hp
import hlprims.onnx
from hlprims.measure.timing import best_times

ENGINES = {"hlprims": lambda path: hlprims.onnx.compile(path).run, "ONNX Runtime": onnx_runtime}


def race(case: Case, seconds: float) -> dict[str, Any]:
    works = [partial(case.work, *map(start, case.files)) for start in ENGINES.values()]
    if not (error := case.error(*(work() for work in works))) <= case.tolerance:
        raise SystemExit(f"{case.title} is off by {error:.1e}")
    if not seconds:
        return {"case": case.title, "error": error}
    ours, theirs = best_times(works, seconds, settle=False)
    times = dict(zip(ENGINES, (ours * 1e3, theirs * 1e3), strict=True))
    return {"case": case.title, "error": error, "ms": times, "ratio": theirs / ours}


def chosen(name: str) -> Iterator[Callable[[Path], Case]]:
    module, _, case = name.partition(".")
    cases = importlib.import_module(f"real_cases.{module}").CASES
    if case and case not in cases:
        raise SystemExit(f"{module} has no case {case!r}; there are {', '.join(cases)}")
    yield from [cases[case]] if case else cases.values()


def main() -> None:
    modules = [module.name for module in pkgutil.iter_modules(real_cases.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"MODULE or MODULE.CASE, of {', '.join(modules)} (default: all)")
    add("--seconds", type=float, default=3, help="for each engine; 0 only checks (default: 3)")
    add("--folder", type=Path, help="where the files that cases make are kept for another run")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    hp.set_num_threads(1)
    makers = [maker for name in options.cases or modules for maker in chosen(name)]
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        print(json.dumps([race(maker(folder), options.seconds) for maker in makers], indent=1))


if __name__ == "__main__":
    main()
