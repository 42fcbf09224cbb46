"""Compiles jobs in other processes, since Halide holds the GIL while it works.

The workers are plain subprocesses: a fork is unsafe beside other libraries' threads, and
multiprocessing's spawn would run the user's script again.
"""

import contextlib
import pickle
import queue
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from hlprims.registry.job import Job

_START = "import sys; sys.path[:] = sys.argv[1:]; import hlprims.generators.worker as w; w.serve()"


def emit_all(work: Sequence[tuple[Job, str]], processes: int) -> Iterator[tuple[int, bytes]]:
    """Compile each job as the function named beside it. Yield indices and objects as they come."""
    idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def emit(index: int) -> tuple[int, bytes]:
        worker = idle.get()
        try:
            return index, _ask(worker, *work[index])
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(processes)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(min(processes, len(work))):
            command = [sys.executable, "-c", _START, *map(str, sys.path)]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            idle.put(worker)
        for done in as_completed([threads.submit(emit, i) for i in range(len(work))]):
            yield done.result()


def _ask(worker: "subprocess.Popen[bytes]", job: Job, name: str) -> bytes:
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((job, name), worker.stdin)
        worker.stdin.flush()
        reply: bytes | Exception = pickle.load(worker.stdout)
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        raise RuntimeError(f"the compiler died on {job}") from None
    if isinstance(reply, Exception):
        raise reply
    return reply
