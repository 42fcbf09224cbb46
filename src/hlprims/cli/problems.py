"""The arguments that name a primitive and its problems, which several commands share."""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hlprims import kernels
from hlprims.cli.display import progress
from hlprims.measure.trial import job_for
from hlprims.problems.checks import whole
from hlprims.problems.notation import Layer, read_batch
from hlprims.registry import PRIMITIVES
from hlprims.registry.primitive import Primitive
from hlprims.registry.recipe import Recipe
from hlprims.runtime import cpu
from hlprims.runtime.threads import set_num_threads


@dataclass(frozen=True)
class Case:
    layer: Layer
    recipe: Recipe


def add_primitives(
    parser: argparse.ArgumentParser, more: Callable[[argparse.ArgumentParser, Primitive], None]
) -> None:
    """Give the command a subcommand for each primitive. `more` adds the command's own flags."""
    commands = parser.add_subparsers(dest="primitive", required=True)
    for primitive in PRIMITIVES.values():
        command = commands.add_parser(primitive.name)
        add = command.add_argument
        add("problems", nargs="*", metavar="PROBLEM", help="in benchdnn's notation")
        add(
            "--batch",
            action="append",
            default=[],
            type=Path,
            metavar="FILE",
            help="problems, one a line",
        )
        add("--mb", type=int, help="a batch size to use in place of each problem's")
        for name, option in primitive.options.items():
            flag = f"--{name.replace('_', '-')}"
            if isinstance(option.default, bool):
                add(flag, action="store_true", help=option.help)
            elif isinstance(option.default, str):
                usual = f" (default: {option.default})" if option.default else ""
                add(flag, default=option.default, help=option.help + usual)
            else:
                add(flag, action="append", default=[], help=option.help)
        algorithms = dict.fromkeys(["auto", *(a.name for a in primitive.algorithms)])
        add("--algorithm", choices=list(algorithms), default="auto")
        add("--isa", choices=cpu.ISAS, type=str.lower, help="default: the best that this CPU has")
        add("--schedule", choices=["default", "source"], default="default")
        add("--threads", type=int, help="default: one for each usable core")
        more(command, primitive)


def read_cases(arguments: argparse.Namespace) -> list[Case]:
    """Check every problem, so that a mistake in the last is not found after an hour's timing."""
    if arguments.threads is not None:
        set_num_threads(arguments.threads)
    cpu.choose_isa(arguments.isa)
    lines = [("", text) for text in arguments.problems]
    for path in arguments.batch:
        lines += [(f"{path}, line {number}: ", text) for number, text in read_batch(path)]
    if not lines:
        raise ValueError("there are no problems; give some, or a file of them with --batch")
    cases = []
    for place, line in lines:
        try:
            cases.append(_case(line, arguments))
        except ValueError as error:
            raise ValueError(f"{place}{error}") from None
    return cases


def compile_cases(cases: list[Case]) -> None:
    jobs = [job_for(case.recipe) for case in cases]
    for _ in progress(kernels.compile_all(jobs), len(jobs), "Compiling"):
        pass


def _case(line: str, arguments: argparse.Namespace) -> Case:
    primitive, layer = PRIMITIVES[arguments.primitive], Layer.parse(line)
    options = {name: getattr(arguments, name) for name in primitive.options}
    problem = primitive.problem(layer.text, **options)
    if arguments.mb is not None:
        batches = [label for label in problem.dynamic if re.fullmatch(r"(\w+_)?mb", label)]
        problem = problem.resized(dict.fromkeys(batches, whole("--mb", arguments.mb, 1)))
    schedule = None if arguments.schedule == "default" else arguments.schedule
    return Case(
        layer, Recipe(primitive.name, problem, arguments.algorithm, arguments.isa, schedule)
    )
