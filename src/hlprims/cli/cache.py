"""Sum up, list or clear the compiled kernels on disk."""

import argparse

from hlprims.cli.display import print_table
from hlprims.engine import cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "clear"])


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        print(f"removed {cache.clear()} kernels from {cache.folder()}")
        return 0
    entries = cache.entries()
    if entries and arguments.action == "list":
        print_table([">kB", "kernel"], ([f"{e.size / 1e3:.0f}", e.description] for e in entries))
    megabytes = sum(entry.size for entry in entries) / 1e6
    print(f"{len(entries)} kernels, {megabytes:.1f} MB, in {cache.folder()}")
    return 0
