"""Turns a pipeline's object file into a library that the runtime can load."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hlprims.runtime import _native, cpu, locks
from hlprims.runtime.files import scratch_folder

_DIRECTIVES = {
    "semaphore|parallel_tasks|do_loop_task|mutex": "async_, or atomic on a tuple",
    "memoization": "memoize",
    "trace": "tracing",
    "debug_to_file": "debug_to_file",
}
"""What brings in the parts of Halide's runtime that ours lacks, by words in their symbols."""


def check_symbols(object_code: bytes) -> None:
    """Refuse code that calls a function of Halide's runtime which ours does not have."""
    runtime = ctypes.CDLL(_native.__file__)
    for symbol in map(bytes.decode, re.findall(rb"(?<=\0)halide_\w+(?=\0)", object_code)):
        if not hasattr(runtime, symbol):
            uses = (name for words, name in _DIRECTIVES.items() if re.search(words, symbol))
            raise ValueError(
                f"the schedule or post-op uses {next(uses, 'a feature of Halide')}, "
                f"which hlprims' runtime does not support (it has no {symbol})"
            )


def find_linker() -> str:
    for name in ("ld", "ld.lld", "ld.gold"):
        if path := shutil.which(name):
            return path
    raise RuntimeError(
        "compiling a kernel needs a linker, and there is no `ld` on PATH; install binutils"
    )


def link(object_code: bytes) -> bytes:
    """Return a shared library whose calls into Halide's runtime reach ours."""
    command = [find_linker(), "-shared", "-z", "noexecstack", "kernel", _native.__file__]
    return _output_of("linking", command, object_code)


def assemble(assembly: bytes, machine: str = cpu.MACHINE, flags: Sequence[str] = ()) -> bytes:
    return _output_of("assembling", [binutil("as", machine), *flags, "kernel"], assembly)


def tool_name(tool: str, machine: str) -> str:
    return tool if machine == cpu.MACHINE else f"{machine}-linux-gnu-{tool}"


def binutil(tool: str, machine: str) -> str:
    """Return the path of `as` or its like, for that machine's code."""
    name = tool_name(tool, machine)
    if path := shutil.which(name):
        return path
    # A cross compiler of another name knows where its own are.
    if name != tool and os.path.isabs(own := ask_compiler(f"-print-prog-name={tool}")):
        return own
    package = "binutils" if name == tool else f"binutils for {machine}"
    raise RuntimeError(f"this code needs `{name}`, which is not on PATH; install {package}")


def given_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", ""))


def ask_compiler(question: str) -> str:
    """Return what the compiler in CC prints for this flag, or nothing if there is none."""
    command = given_compiler()
    if not (command and shutil.which(command[0])):
        return ""
    quiet = subprocess.DEVNULL
    with locks.spawn([*command, question], stdout=subprocess.PIPE, stderr=quiet) as compiler:
        return compiler.communicate()[0].decode(errors="replace").strip()


def run_tool(command: Sequence[str | Path], folder: Path, failure: str) -> None:
    """Run a program in the folder. If it fails, raise `failure` with what it printed."""
    with locks.spawn(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as tool:
        printed = tool.communicate()[0].decode(errors="replace")
    if tool.returncode:
        raise RuntimeError(f"{failure}: {printed.strip()}")


def _output_of(step: str, command: list[str], kernel: bytes) -> bytes:
    with scratch_folder() as folder:
        (folder / "kernel").write_bytes(kernel)
        run_tool([*command, "-o", "output"], folder, f"{step} a kernel failed")
        return (folder / "output").read_bytes()
