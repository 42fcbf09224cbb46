"""The arguments that name a primitive and its problems, which several commands share."""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hlprims.cli import batch_files, examples, models
from hlprims.cli.display import complain
from hlprims.engine import kernels, problem_text, schedule_text
from hlprims.engine.progress import progress
from hlprims.engine.recipe import Recipe, host_target
from hlprims.engine.registry import PRIMITIVES, Primitive
from hlprims.measure.trial import job_for
from hlprims.problems.checks import whole
from hlprims.problems.notation import Layer
from hlprims.runtime import cpu
from hlprims.runtime.threads import set_num_threads
from hlprims.schedules.targets import Target

BUNDLE = "bundle"
"""It stands in a primitive's place, and may be left out before a bundle's folder."""


@dataclass(frozen=True)
class Case:
    layer: Layer
    recipe: Recipe


def add_primitives(
    parser: argparse.ArgumentParser,
    more: Callable[[argparse.ArgumentParser, Primitive], None],
    for_models: Callable[[argparse.ArgumentParser], None] | None = None,
    for_bundles: Callable[[argparse.ArgumentParser], None] | None = None,
) -> None:
    """Give the command a subcommand for each primitive. The functions add its own flags."""
    commands = parser.add_subparsers(dest="primitive", required=True)
    if for_models:
        command = commands.add_parser(models.WORD, help="a whole model; FILE.onnx alone will do")
        command.epilog = examples.epilog(parser.prog, "net.onnx --shape x=1x3x224x224")
        models.add_arguments(command)
        command.add_argument("--threads", type=int, help="default: one for each usable core")
        for_models(command)
    if for_bundles:
        command = commands.add_parser(BUNDLE, help="a model's bundle; its folder alone will do")
        command.epilog = examples.epilog(command.prog, "net --threads 1")
        for_bundles(command)
    for primitive in PRIMITIVES.values():
        command = commands.add_parser(primitive.name)
        command.epilog = examples.epilog(command.prog, examples.problem_of(primitive))
        add = command.add_argument
        add(
            "problems",
            nargs="*",
            metavar="PROBLEM",
            help="in benchdnn's notation, or as in a report",
        )
        add(
            "--batch",
            action="append",
            default=[],
            type=Path,
            metavar="FILE",
            help="a file of problems: a batch file of benchdnn's, or oneDNN's verbose log",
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
        add("--algorithm", choices=["auto", *primitive.algorithms], default="auto")
        add(
            "--isa",
            choices=list(cpu.ISAS),
            type=str.lower,
            help="default: the best that this CPU has",
        )
        add("--schedule", default="default", help=schedule_text.FORMS)
        add("--threads", type=int, help="default: one for each usable core")
        more(command, primitive)


def read_cases(arguments: argparse.Namespace, isa: str | None = None) -> list[Case]:
    """Check every problem before any runs. A bad one is reported, and the others go on without it.

    `arguments.skipped` then counts the bad ones, for the command's exit status. Schedules are for
    `isa`, which need not run here, or else for that of the arguments.
    """
    if arguments.threads is not None:
        set_num_threads(arguments.threads)
    if arguments.mb is not None:
        whole("--mb", arguments.mb, 1)
    target = host_target(isa or cpu.choose_isa(arguments.isa))
    for path in (path for path in arguments.batch if str(path).isdecimal() and not path.exists()):
        raise ValueError(f"--batch takes a file of problems; for a batch size, use --mb {path}")
    reader = batch_files.Reader(arguments.primitive)
    texts = problem_text.grouped(PRIMITIVES[arguments.primitive], arguments.problems)
    lines = [batch_files.Line("", text) for text in texts]
    lines += [line for path in arguments.batch for line in reader.read(path)]
    if not lines:
        raise ValueError("there are no problems; give some, or a file of them with --batch")
    if reader.ignored:
        complain(f"the command's own flags stand in for the file's {', '.join(reader.ignored)}")

    cases, errors, schedule = [], [], schedule_text.read(arguments.schedule)
    for line in lines:
        try:
            cases.append(_case(line, arguments, schedule, target))
        except ValueError as error:
            errors.append(f"{line.place}: {error}" if line.place else str(error))
    for message in errors if cases else errors[:-1]:
        complain(message)
    if not cases:
        raise ValueError(errors[-1])
    arguments.skipped = len(errors)
    return cases


def compile_cases(cases: list[Case]) -> None:
    jobs = [job_for(case.recipe) for case in cases]
    for _ in progress(kernels.compile_all(jobs), len(jobs), "Compiling"):
        pass


def _case(
    line: batch_files.Line,
    arguments: argparse.Namespace,
    schedule: schedule_text.Wanted,
    target: Target,
) -> Case:
    if line.error:
        raise ValueError(line.error)
    primitive, layer = PRIMITIVES[arguments.primitive], problem_text.layer_of(line.text)
    options = {name: getattr(arguments, name) for name in (*primitive.options, "algorithm")}
    options |= {"problem": line.text, "schedule": schedule}
    recipe = Recipe.described(primitive.name, options, target)
    problem = recipe.problem
    if batch := arguments.mb or line.batch:
        # A model's product has its rows compiled in, and they are its batch all the same.
        labels = (k for tensor in problem.inputs + problem.outputs for k in tensor.labels)
        problem = problem.resized({k: batch for k in labels if re.fullmatch(r"(\w+_)?mb", k)})
    recipe = replace(recipe, problem=problem, isa=arguments.isa)
    recipe.job(primitive.weights, target)  # The algorithm or the knobs may not suit this problem.
    return Case(layer, recipe)
