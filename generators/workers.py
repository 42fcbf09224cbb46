"""The pool of processes, in which kernels are compiled and candidates are timed.

Halide holds the GIL while it works, and a candidate may crash or hang. The workers are plain
subprocesses: a fork is unsafe beside other libraries' threads, and multiprocessing's spawn would
run the user's script again. They are no defence against hostile code.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from hlprims.generators.job import Job
from hlprims.runtime import _native, locks
from hlprims.schedules.custom import pickled

Value = TypeVar("Value")

_START = "import sys; sys.path[:] = sys.argv[1:]; import hlprims.generators.workers as w; w.serve()"


class CrashError(RuntimeError):
    """A worker died before it could answer."""


class Workers(ThreadPoolExecutor):
    """A thread for each core. `call` finds it a process, which is kept until it dies."""

    def __init__(self, time_limit: float = 0, most: int = sys.maxsize) -> None:
        self.time_limit = time_limit
        """The seconds that one call may take, or 0 for any number."""
        self.width = min(_native.usable_cores(), most)
        super().__init__(self.width)
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._starting, self._is_open = locks.new(), True

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._is_open = False
        for process in list(self._processes):
            process.kill()
        self.shutdown(cancel_futures=True)
        for process in list(self._processes):
            self._reap(process)

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return what the function returns in another process, or raise what it raises."""
        request, process = pickled((function, arguments)), self._take()
        assert process.stdin and process.stdout
        try:
            pickle.dump((self.time_limit, request), process.stdin)
            process.stdin.flush()
            reply: Value | Exception = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._cause_of_death(self._reap(process)) from None
        self._idle.put(process)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def each(
        self, function: Callable[[Any], Value], items: Iterable[Any]
    ) -> list[Value | Exception]:
        """Call on all cores, for work that is not timed. An error takes its result's place."""
        futures = [self.submit(self.call, function, item) for item in items]
        return [e if isinstance(e := f.exception(), Exception) else f.result() for f in futures]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the processes, and any tools that they run, so that something can be timed."""

        def send(number: int) -> None:
            for process in list(self._processes):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

        with self._starting:
            try:
                send(signal.SIGSTOP)
                yield
            finally:
                send(signal.SIGCONT)

    def emit(self, job: Job, name: str) -> bytes:
        """Return the object code of the job, as the function `name`."""
        try:
            return self.call(_emit, job, name)
        except CrashError as error:
            raise RuntimeError(f"the compiler died on {job}: {error}") from None

    def _take(self) -> "subprocess.Popen[bytes]":
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
        # NumPy's threads would spin on after each reference, beside the kernel that is timed.
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        with self._starting:
            if not self._is_open:
                raise RuntimeError("the work was interrupted")
            # In a group of its own, it leaves Ctrl-C to this process.
            process = locks.spawn(command, stdin=pipe, stdout=pipe, env=env, process_group=0)
            self._processes.add(process)
            _native.unbind(process.pid)
        return process

    def _reap(self, process: "subprocess.Popen[bytes]") -> int:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            process.wait(1)
        with contextlib.suppress(OSError), process:
            process.kill()
        self._processes.discard(process)
        return process.wait()

    def _cause_of_death(self, status: int) -> Exception:
        if status == -signal.SIGALRM:
            return TimeoutError(f"it ran past the time limit of {self.time_limit:.3g} s")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return CrashError(f"it crashed its process ({cause})")


def serve() -> None:
    """The far end: answer each request on standard input, until that is closed."""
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


def _emit(job: Job, name: str) -> bytes:
    from hlprims.generators import pipeline  # only the far end needs Halide

    return pipeline.emit(job, name)


def _reported(error: Exception) -> bytes:
    """Keep the innermost frames, which for a user's function say which line was at fault."""
    error.add_note("".join(traceback.format_tb((error.__cause__ or error).__traceback__)[-2:]))
    try:
        pickle.loads(reply := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return reply
