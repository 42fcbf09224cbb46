"""Build a bundle: a small library of your kernels, for C and for Python."""

import argparse
import signal
from pathlib import Path

from hlprims.bundles import building, folder, spec
from hlprims.bundles.contents import Contents
from hlprims.cli.display import print_table, printable
from hlprims.engine.progress import progress
from hlprims.engine.recipe import COMMON_OPTIONS
from hlprims.engine.registry import PRIMITIVES, Option


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", nargs="?", type=Path, metavar="KERNELS.toml")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="the bundle's folder")
    parser.add_argument("--list", action="store_true", help="show the generators and parameters")


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        _list_generators()
        return 0
    if not arguments.spec or not arguments.output:
        raise ValueError(
            "build needs a description and a folder: hlprims build KERNELS.toml -o DIR"
        )
    bundle = spec.read(arguments.spec)
    count = f"{len(bundle.kernels)} kernel{'s' * (len(bundle.kernels) > 1)}"
    write(building.of_kernels(bundle), arguments.output, count)
    for kernel in bundle.kernels:
        given = [target for target, job in kernel.jobs.items() if job.origin == "given"]
        if 0 < len(given) < len(kernel.jobs):
            print(f"{kernel.name} has its schedule on {', '.join(given)}, and elsewhere the rule's")
    return 0


def write(bundle: Contents, output: Path, what: str) -> None:
    # Being told to stop must undo as much as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for _ in progress(bundle.write(output), len(bundle.symbols) + 1, "Building"):
            pass
    finally:
        signal.signal(signal.SIGTERM, before)
    library = output / folder.paths(bundle.name).shared
    size = f"{library.stat().st_size / 1e3:.0f} kB"
    print(f"{printable(str(library))}: {what} for {', '.join(bundle.targets)}, {size}")


def _list_generators() -> None:
    def row(generator: str, key: str, option: Option) -> list[str]:
        default = option.default
        shown = str(default).lower() if isinstance(default, bool | str) else ""
        return [generator, key, shown, option.help]

    rows = [row("(every one)", key, option) for key, option in COMMON_OPTIONS.items()]
    stage = "whole, or pack_w and then packed; a bundle has all three, and no such key"
    rows.append(["(every one)", "stage", "whole", stage])
    threads = "the count to cut the work for, or input; a bundle finds it out, and has no such key"
    rows.append(["(every one)", "threads", "4", threads])
    for primitive in PRIMITIVES.values():
        rows.append([primitive.name, "algorithm", "auto", ", ".join(primitive.algorithms)])
        rows += [row("", key, option) for key, option in primitive.options.items()]
    print_table(["generator", "parameter", "default", "meaning"], rows)
