"""Turns a pipeline's object file into a library that the runtime can load."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from hlprims.runtime import _native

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


def assemble(assembly: bytes) -> bytes:
    if not shutil.which("as"):
        raise RuntimeError("this kernel needs an assembler, and there is no `as`; install binutils")
    return _output_of("assembling", ["as", "kernel"], assembly)


def _output_of(step: str, command: list[str], kernel: bytes) -> bytes:
    with tempfile.TemporaryDirectory(prefix="hlprims-") as folder:
        Path(folder, "kernel").write_bytes(kernel)
        command = [*command, "-o", "output"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{step} a kernel failed: {done.stderr.strip()}")
        return Path(folder, "output").read_bytes()
