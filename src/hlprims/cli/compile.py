"""Compile an ONNX file into a bundle: a library, a header and the weights."""

import argparse
from pathlib import Path

from hlprims.bundles import building, spec
from hlprims.bundles.models import of_model
from hlprims.cli import build, models
from hlprims.engine.schedule_text import elsewhere
from hlprims.runtime import cpu


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    models.add_schedules(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the bundle's folder")
    add("--name", help="the prefix of its C functions (default: the folder's name)")
    add(
        "--target",
        action="append",
        choices=list(cpu.ISAS),
        type=str.lower,
        help="may be repeated (default: all but generic, for this machine or the compiler in CC)",
    )


def run(arguments: argparse.Namespace) -> int:
    name = building.name_for(arguments.output) if arguments.name is None else arguments.name
    targets = spec.targets_from(arguments.target)
    model = models.read(arguments, takes_ranges=True)
    bundle = of_model(model, name, targets)
    build.write(
        bundle, arguments.output, f"a model with {len(bundle.weights) / 1e6:.1f} MB of weights"
    )
    if bundle.targets[1:] and any(elsewhere(s) != s for s in model._schedules.named.values()):
        own = spec.own_target(bundle.targets)
        print(f"the given knobs are for {own}, and the other targets follow the rule")
    return 0
