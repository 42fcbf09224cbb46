"""Search for the fastest schedules, and log them for later calls and builds."""

import argparse
import collections
import sys
from pathlib import Path

from hlprims import explore
from hlprims.cli import models, problems
from hlprims.cli.display import printable
from hlprims.engine import tuning_log
from hlprims.engine.progress import bar
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import Primitive
from hlprims.explore.subjects import settled
from hlprims.explore.trying import duration
from hlprims.measure.models import sample_inputs
from hlprims.problems.checks import whole
from hlprims.problems.notation import Layer
from hlprims.runtime import cpu
from hlprims.runtime.threads import get_num_threads


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_primitives(parser, _add_flags, _add_model_flags)


def _add_flags(command: argparse.ArgumentParser, _: Primitive | None = None) -> None:
    add = command.add_argument
    add("--budget", type=float, default=60, metavar="SECONDS", help="per problem (default: 60)")
    add("--time-limit", type=float, default=20, metavar="SECONDS", help="per candidate (20)")
    add("--only", action="append", default=[], metavar="KNOB", help="change no other knobs")
    add("--cold", action="store_true", default=None, help="weights from memory, as in a model")
    add("--trials", action="store_true", help="list every candidate")
    add("--log", type=Path, metavar="FILE", help="default: the one that calls and builds read")
    command.set_defaults(cases=problems.read_cases)


def _add_model_flags(command: argparse.ArgumentParser) -> None:
    _add_flags(command)
    command.add_argument("--layers", type=int, default=10, metavar="N", help="how many (10)")
    command.set_defaults(cases=_slowest_layers, isa=None)


def _slowest_layers(arguments: argparse.Namespace) -> list[problems.Case]:
    """Layers that pose the same problem count together."""
    count, model = whole("--layers", arguments.layers, 1), models.read(arguments)
    seconds = collections.defaultdict[Recipe, float](float)
    for layer, time in model._profile(sample_inputs(model)):
        if layer.recipe:
            seconds[layer.recipe] += time
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:count]
    return [
        problems.Case(Layer("", f"{recipe.primitive} {recipe.problem}"), recipe)
        for recipe in slowest
    ]


def _show_best(candidate: explore.Candidate) -> None:
    print(f"  best so far, {candidate}", file=sys.stderr, flush=True)


def run(arguments: argparse.Namespace) -> int:
    budget = duration("--budget", arguments.budget)
    limit = duration("--time-limit", arguments.time_limit)
    log = (arguments.log or tuning_log.location()).expanduser().absolute()
    settings = {"only": arguments.only, "time_limit": limit, "log": log, "cold": arguments.cold}
    settings["on_best"] = _show_best
    cases = arguments.cases(arguments)
    tuning_log.check_writable(log)

    def finals(case: problems.Case) -> int:
        recipe, target = case.recipe, settled(case.recipe).target
        return len(tuning_log.winners(log, recipe.primitive, recipe.planned_problem, target))

    # An interrupted batch goes on where it stopped.
    cases.sort(key=finals)
    print(f"{cpu.model()}, {cpu.choose_isa(arguments.isa)}, {get_num_threads()} thread(s)")
    try:
        for case in cases:
            with bar("Tuning") as progress:
                tuned = explore.tune(case.recipe, budget, progress=progress, **settings)
            for candidate in tuned.trials if arguments.trials else ():
                print(f"  {printable(str(candidate))}")
            print(f"{printable(str(case.layer))}: {tuned}", flush=True)
    except KeyboardInterrupt:
        print(f"hlprims: all trials so far are in {log}; run again to resume", file=sys.stderr)
        raise
    unread = log != tuning_log.location()
    print(f"logged in {log}" + "; set HLPRIMS_TUNING_LOG to it for calls to use it" * unread)
    return 0
