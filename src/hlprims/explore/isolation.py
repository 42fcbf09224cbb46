"""Runs work in subprocesses, so that a crash or a hang costs one candidate and no more."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from hlprims.runtime import _native, locks
from hlprims.schedules.custom import pickled

Item = TypeVar("Item")
Value = TypeVar("Value")

MAX_PROCESSES = 8
"""Each holds a compiler, of some 200 MB."""

_START = "import sys; sys.path[:] = sys.argv[1:]; import hlprims.explore.isolation as i; i.serve()"


class Sandbox:
    """Processes that are kept between calls, and replaced when they die. It is no defence against
    hostile code."""

    def __init__(self, time_limit: float) -> None:
        self.time_limit = time_limit
        self.width = min(_native.usable_cores(), MAX_PROCESSES)
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()
        self._all: list[subprocess.Popen[bytes]] = []
        self._threads = ThreadPoolExecutor(self.width)
        self._lock, self._open = locks.new(), True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
        for process in list(self._all):
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in list(self._all):
            self._bury(process)

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return what the function returns in another process, or raise what it raises."""
        request = pickled((function, arguments))
        process = self._take()
        assert process.stdin and process.stdout
        try:
            pickle.dump((self.time_limit, request), process.stdin)
            process.stdin.flush()
            reply: Value | Exception = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._cause_of_death(self._bury(process)) from None
        self._idle.put(process)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def each(
        self, function: Callable[[Item], Value], items: Iterable[Item]
    ) -> list[Value | Exception]:
        """Call on all cores, for work that is not timed. An error takes its result's place."""
        futures = [self._threads.submit(self.call, function, item) for item in items]
        return [e if isinstance(e := f.exception(), Exception) else f.result() for f in futures]

    def _take(self) -> "subprocess.Popen[bytes]":
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
        # NumPy's threads would spin on after each reference, beside the kernel that is timed.
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        with self._lock:
            if not self._open:
                raise RuntimeError("the work was interrupted")
            # In a group of its own, it leaves Ctrl-C to this process.
            process = locks.spawn(command, stdin=pipe, stdout=pipe, env=env, process_group=0)
            self._all.append(process)
        return process

    def _bury(self, process: "subprocess.Popen[bytes]") -> int:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            process.wait(1)
        with contextlib.suppress(OSError), process:
            process.kill()
        with contextlib.suppress(ValueError):
            self._all.remove(process)
        return process.wait()

    def _cause_of_death(self, status: int) -> Exception:
        if status == -signal.SIGALRM:
            return TimeoutError(f"it ran past the time limit of {self.time_limit:.3g} s")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return RuntimeError(f"it crashed its process ({cause})")


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # nothing that is printed may reach the replies
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        limit, request = pickle.load(sys.stdin.buffer)
        # The kernel enforces the limit: inside Halide too, and even if the parent is gone.
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            function, arguments = pickle.loads(request)
            reply = pickle.dumps(function(*arguments))
        except Exception as error:
            reply = _reported(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdout.flush()
        replies.write(reply)
        replies.flush()


def _reported(error: Exception) -> bytes:
    """Keep the innermost frames, which for a user's function say which line was at fault."""
    error.add_note("".join(traceback.format_tb((error.__cause__ or error).__traceback__)[-2:]))
    try:
        pickle.loads(reply := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return reply
