"""The `hlprims` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from hlprims import __version__
from hlprims.cli import bench, build, cache, compile, examples, explain, info, models, tune, verify
from hlprims.cli.display import complain
from hlprims.cli.problems import BUNDLE
from hlprims.engine.registry import PRIMITIVES
from hlprims.measure.peers import PeerUnavailableError
from hlprims.measure.trial import WrongResultError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="hlprims", description="CPU deep-learning primitives in Halide.")
    top.epilog = examples.epilog("hlprims compile", examples.COMMANDS["compile"])
    top.add_argument("--version", action="version", version=f"hlprims {__version__}")
    top.set_defaults(skipped=0)
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    for module in (info, verify, bench, explain, tune, build, compile, cache):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.epilog = examples.epilog(command.prog, examples.COMMANDS[name])
        command.set_defaults(run=module.run)
        module.configure(command)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, or 1 for a wrong result, or 2 after a line about each thing that was not done."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A user's names may be beyond the locale.
    try:
        arguments = parser().parse_args(_spelled_out(sys.argv[1:] if argv is None else argv))
        return int(arguments.run(arguments)) or 2 * bool(arguments.skipped)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except WrongResultError as error:
        return _fail(error, 1)
    except (
        MemoryError,
        OSError,
        PeerUnavailableError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        return _fail(error, 2)


def _spelled_out(words: Sequence[str]) -> Sequence[str]:
    is_model = any(word.lower().endswith(".onnx") for word in words)
    if is_model and words[0] in ("bench", "tune") and words[1] not in (*PRIMITIVES, models.WORD):
        return [words[0], models.WORD, *words[1:]]
    is_folder = words[1:] and words[0] == "bench" and os.path.isdir(words[1])
    if is_folder and words[1] not in (*PRIMITIVES, models.WORD, BUNDLE):
        return [words[0], BUNDLE, *words[1:]]
    return words


def _fail(error: Exception, status: int) -> int:
    complain(str(error) or type(error).__name__)
    return status
