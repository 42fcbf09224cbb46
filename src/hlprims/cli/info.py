"""Show the CPU, targets, threads and cache that calls will use."""

import argparse
import importlib.metadata

from hlprims.engine import cache
from hlprims.engine.recipe import host_target
from hlprims.engine.registry import PRIMITIVES
from hlprims.runtime import cpu, linker
from hlprims.runtime.threads import get_num_threads


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    target = host_target(cpu.choose_isa(None))
    try:
        found = linker.find_linker()
    except RuntimeError as error:
        found = str(error)
    facts = {
        **{package: importlib.metadata.version(package) for package in ("hlprims", "halide")},
        "cpu": cpu.model(),
        "caches": f"L1 {target.l1_bytes >> 10} KiB, L2 {target.l2_bytes >> 10} KiB",
        "targets": f"{', '.join(cpu.usable_isas())} (calls use {target.name})",
        "threads": get_num_threads(),
        "linker": found,
        "kernels": cache.folder(),
        "primitives": ", ".join(PRIMITIVES),
    }
    for name, fact in facts.items():
        print(f"{name:<12}{fact}")
    return 0
