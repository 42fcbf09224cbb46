"""Show the CPU, targets, threads and cache that calls will use."""

import argparse
import importlib.metadata
from collections.abc import Callable

from hlprims.engine import cache
from hlprims.engine.recipe import host_target
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.importing import halide_version
from hlprims.runtime import cpu, linker
from hlprims.runtime.threads import get_num_threads


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    target = host_target(cpu.choose_isa(None))
    facts = {
        "hlprims": importlib.metadata.version("hlprims"),
        "halide": _found(halide_version),
        "cpu": cpu.model(),
        "caches": f"L1 {target.l1_bytes >> 10} KiB, L2 {target.l2_bytes >> 10} KiB",
        "targets": f"{', '.join(cpu.usable_isas())} (calls use {target.name})",
        "threads": get_num_threads(),
        "linker": _found(linker.find_linker),
        "kernels": cache.folder(),
        "primitives": ", ".join(PRIMITIVES),
    }
    for name, fact in facts.items():
        print(f"{name:<12}{fact}")
    return 0


def _found(find: Callable[[], str]) -> str:
    try:
        return find()
    except RuntimeError as error:
        return str(error)
