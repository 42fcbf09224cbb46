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
    with tempfile.TemporaryDirectory(prefix="hlprims-") as folder:
        Path(folder, "kernel.o").write_bytes(object_code)
        flags = ["-shared", "-z", "noexecstack", "-o", "kernel.so"]
        command = [find_linker(), *flags, "kernel.o", _native.__file__]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"linking a kernel failed: {done.stderr.strip()}")
        return Path(folder, "kernel.so").read_bytes()
