"""Check and time a schedule, and show the code that it became."""

import argparse
import dataclasses
from typing import Any

from hlprims import explore
from hlprims.cli import problems
from hlprims.engine import schedule_text
from hlprims.engine.registry import Primitive
from hlprims.explore.results import PARTS, unrun_report
from hlprims.explore.subjects import recipe_of, settled
from hlprims.explore.tasks import code_of
from hlprims.explore.trying import with_knobs
from hlprims.generators.job import Job
from hlprims.problems.checks import one_of
from hlprims.runtime import cpu
from hlprims.schedules.knobs import Knobs


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_primitives(parser, _add_flags)


def _add_flags(command: argparse.ArgumentParser, _: Primitive) -> None:
    add = command.add_argument
    add("--knob", action="append", default=[], metavar="NAME=VALUE", help="change a knob")
    add("--may-spill", action="store_true", help="let the knobs go past the register budget")
    add("--function", metavar="FILE:NAME", help="run a Python file, and schedule by its function")
    shown = "default: loop_nest and inner_loop; directives alone are a file for --function"
    add("--show", action="append", choices=PARTS, help=shown)


def run(arguments: argparse.Namespace) -> int:
    if arguments.function and arguments.schedule != "default":
        raise ValueError("give --function or --schedule, and not both")
    isa, is_file = arguments.isa, arguments.show == ["directives"]
    runs = not is_file and isa in (None, *cpu.usable_isas())
    if not runs:
        arguments.isa = None  # Nothing is run, so the target need not be one that this CPU has.
    cases = problems.read_cases(arguments, isa)
    custom = schedule_text.from_file(arguments.function) if arguments.function else None
    parts = arguments.show or ("loop_nest", "inner_loop")
    for i, case in enumerate(cases):
        recipe = dataclasses.replace(recipe_of(case.recipe, custom), isa=isa)
        if arguments.knob:
            knobs = _changed(settled(recipe).knobs, arguments.knob)
            recipe = dataclasses.replace(recipe, schedule=with_knobs(recipe.schedule, knobs))
        if runs:
            text = explore.attempt(recipe, may_spill=arguments.may_spill).report(parts)
        else:
            job = settled(recipe, arguments.may_spill and bool(custom or arguments.knob))
            text = _directives(job) if is_file else unrun_report(recipe, job, code_of(job), parts)
        print("\n" * bool(i) + text)
    return 0


def _directives(job: Job) -> str:
    from hlprims.generators import directives  # This imports Halide.

    return directives.written(job, directives.recorded(job)[1]).rstrip()


def _changed(knobs: Knobs, settings: list[str]) -> Knobs:
    changes: dict[str, Any] = {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.partition("="))
        one_of(f"a knob of {type(knobs).__name__}", name, dataclasses.asdict(knobs))
        truth = {"true": True, "false": False}.get(text.lower(), text)
        changes[name] = int(text) if text.isdecimal() else truth
    return dataclasses.replace(knobs, **changes)
