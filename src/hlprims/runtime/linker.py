"""Turns a pipeline's object file into a library that the runtime can load."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from hlprims.runtime import _native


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
