"""The size of the thread pool."""

import os
import warnings

from hlprims.problems.checks import whole
from hlprims.runtime import _native

MAX_THREADS = _native.MAX_THREADS


def get_num_threads() -> int:
    """Return how many threads a call may use, the caller's included."""
    return _native.get_threads()


def set_num_threads(count: int) -> None:
    """Resize the pool. By default it has a thread per core that affinity and cgroups allow."""
    _native.set_threads(whole("the number of threads", count, 1, MAX_THREADS))


def _read_environment() -> None:
    if text := os.environ.get("HLPRIMS_NUM_THREADS", "").strip():
        try:
            set_num_threads(int(text))
        except ValueError:
            # An exception here would break the import of programs that never call us.
            warnings.warn(
                f"ignoring HLPRIMS_NUM_THREADS={text!r}: "
                f"it must be a whole number from 1 to {MAX_THREADS}",
                stacklevel=1,
            )


_read_environment()
