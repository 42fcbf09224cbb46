"""An emulated Arm machine, with this package in a Python of its own and without Halide."""

import compileall
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
from programs import run, tool

import hlprims

CROSS = "aarch64-linux-gnu-gcc"
CPUS = {"cortex-a53": "neon", "neoverse-n1": "neon_dot"}
"""With the best target that each has."""
TESTS = Path(__file__).parents[1]
PYTHON = TESTS.parent / ".peers/arm"
VERSION = "{}.{}".format(*sys.version_info)

every_cpu = pytest.mark.parametrize("cpu", CPUS)


def emulator(cpu):
    """Return the words to put before a program."""
    libc = Path(run(tool(CROSS), "-print-file-name=libc.so.6").strip()).resolve()
    return [tool("qemu-aarch64"), "-L", libc.parents[1], "-cpu", cpu]


class Board:
    def __init__(self, folder):
        if not (PYTHON / "packages").exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test-arm` sets this up")
        self._folder, package = folder, folder / "hlprims"
        unwanted = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(Path(hlprims.__file__).parent, package, ignore=unwanted)
        shutil.copy(TESTS / "fences.py", folder)
        with mock.patch("sys.pycache_prefix", None):
            compileall.compile_dir(folder, quiet=1)  # It takes far longer under emulation.
        flags = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-shared", "-fPIC"]
        flags += [f"-I{PYTHON}/include/python{VERSION}", "-Wl,-soname,libhlprims_runtime.so"]
        sources = (package / "runtime/c").rglob("*.c")
        run(tool(CROSS), *flags, *sources, "-o", package / "runtime/_native.abi3.so")

    def call(self, cpu, function, *arguments):
        """Return what a function returns there. It must import whatever it needs."""
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        code = "f, arguments = load(stdin.buffer); dump(f(*arguments), open(argv[1], 'wb'))"
        code = f"from pickle import dump, load; from sys import argv, stdin; {code}"
        answer = self._folder / "answer"
        done = subprocess.run(
            [*emulator(cpu), PYTHON / f"bin/python{VERSION}", "-u", "-c", code, answer],
            input=cloudpickle.dumps((function, arguments)),
            capture_output=True,
            env={
                "PYTHONPATH": f"{self._folder}:{PYTHON}/packages",
                "HLPRIMS_CACHE_DIR": str(self._folder / "cache"),
                "HLPRIMS_NUM_THREADS": "3",
                "OPENBLAS_NUM_THREADS": "1",
            },
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]
        return pickle.loads(answer.read_bytes())
