"""Check and time a schedule, and show the code that it became."""

import argparse
import dataclasses
import runpy
from typing import Any

from hlprims import explore
from hlprims.cli import problems
from hlprims.engine.registry import Primitive
from hlprims.explore.results import PARTS
from hlprims.explore.trying import with_knobs
from hlprims.problems.checks import one_of
from hlprims.schedules.custom import CustomSchedule
from hlprims.schedules.knobs import Knobs


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_primitives(parser, _add_flags)


def _add_flags(command: argparse.ArgumentParser, _: Primitive) -> None:
    add = command.add_argument
    add("--knob", action="append", default=[], metavar="NAME=VALUE", help="change a knob")
    add("--may-spill", action="store_true", help="let the knobs go past the register budget")
    add("--function", metavar="FILE:NAME", help="run a Python file, and schedule by its function")
    add("--show", action="append", choices=PARTS, help="default: loop_nest and inner_loop")


def run(arguments: argparse.Namespace) -> int:
    try:
        return _explain(arguments)
    except (ArithmeticError, AttributeError, ImportError, LookupError, NameError, SyntaxError) as e:
        if not arguments.function:
            raise
        raise ValueError(f"{arguments.function} raised {type(e).__name__}: {e}") from None


def _explain(arguments: argparse.Namespace) -> int:
    cases = problems.read_cases(arguments)
    custom = _function(arguments.function) if arguments.function else None
    for i, case in enumerate(cases):
        schedule: Knobs | CustomSchedule | None = custom
        if arguments.knob:
            knobs = explore.knobs_of(case.recipe, custom)
            schedule = with_knobs(custom, _changed(knobs, arguments.knob))
        result = explore.attempt(case.recipe, schedule, may_spill=arguments.may_spill)
        print("\n" * bool(i) + result.report(arguments.show or ("loop_nest", "inner_loop")))
    return 0


def _function(text: str) -> CustomSchedule:
    path, _, name = text.rpartition(":")
    if not path:
        raise ValueError(f"--function must be such as mine.py:schedule, not {text!r}")
    defined = {key: value for key, value in runpy.run_path(path).items() if key[:2] != "__"}
    found = defined[one_of(f"a name in {path}", name, defined)]
    return found if isinstance(found, CustomSchedule) else CustomSchedule(found)


def _changed(knobs: Knobs, settings: list[str]) -> Knobs:
    changes: dict[str, Any] = {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.partition("="))
        one_of(f"a knob of {type(knobs).__name__}", name, dataclasses.asdict(knobs))
        truth = {"true": True, "false": False}.get(text.lower(), text)
        changes[name] = int(text) if text.isdecimal() else truth
    return dataclasses.replace(knobs, **changes)
