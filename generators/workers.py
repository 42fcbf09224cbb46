"""Compiles jobs in other processes, since Halide holds the GIL while it works.

The workers are plain subprocesses: a fork is unsafe beside other libraries' threads, and
multiprocessing's spawn would run the user's script again.
"""

import contextlib
import pickle
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from hlprims.generators.job import Job
from hlprims.runtime import _native, locks
from hlprims.schedules.custom import pickled

_START = "import sys; sys.path[:] = sys.argv[1:]; import hlprims.generators.worker as w; w.serve()"


class Workers(ThreadPoolExecutor):
    """A thread for each core. Work that is submitted calls `emit`, which finds it a process."""

    def __init__(self) -> None:
        super().__init__(_native.usable_cores())
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._starting, self._is_open = locks.new(), True

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._is_open = False
        for process in self._processes:
            process.kill()
        self.shutdown(cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(OSError):
                process.communicate()

    def emit(self, job: Job, name: str) -> bytes:
        """Return the object code of the job, as the function `name`."""
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process = self._start()
        try:
            return _ask(process, job, name)
        finally:
            self._idle.put(process)

    def _start(self) -> "subprocess.Popen[bytes]":
        command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
        with self._starting:
            if not self._is_open:
                raise RuntimeError("compiling was interrupted")
            self._processes.append(locks.spawn(command, stdin=pipe, stdout=pipe))
            _native.unbind(self._processes[-1].pid)
            return self._processes[-1]


def _ask(worker: "subprocess.Popen[bytes]", job: Job, name: str) -> bytes:
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(pickled((job, name)))
        worker.stdin.flush()
        reply: bytes | Exception = pickle.load(worker.stdout)
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        raise RuntimeError(f"the compiler died on {job}") from None
    if isinstance(reply, Exception):
        raise reply
    return reply
