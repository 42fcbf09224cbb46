from os import PathLike
from typing import Any

MAX_THREADS: int

class Kernel:
    """A loaded pipeline. Its library is unloaded with the last reference."""

class Workspace:
    """The arena and the rooms of one run at a time. They grow and shrink as runs need."""

    def view(self, slot: int, /) -> memoryview:
        """Return the room of this slot, or else the arena. It is valid until the next run."""
    def failed_call(self) -> int:
        """Return the number of the call at which the latest run failed, or -1."""

class Program:
    """An assembled program with its kernels. It keeps alive the constants that they read."""

    def __new__(
        cls,
        arrays: tuple[tuple[type, Any, int | None, int, bytes, bytes], ...],
        code: bytes,
        kernels: tuple[Kernel, ...],
        given_sizes: int,
        sizes: int,
        constants: object,
        /,
    ) -> Program: ...
    def run(self, *arrays: object) -> bool:
        """Run without the GIL, or return False if the arrays are not exactly as expected."""
    def measure(self, sizes: Any, /, *arrays: object) -> int:
        """Fill a table of int64 from the first arrays. Return the arena's bytes, or less than 0."""
    def run_in(self, sizes: Any, workspace: Workspace, seconds: Any, /, *arrays: object) -> bool:
        """Like `run`, and leave in `sizes` those that depend on data. `seconds`, unless None, has
        a float64 for each call. A long loop lets Python handle its signals."""

def address(array: Any) -> int: ...
def evict(array: Any) -> None:
    """Take a dense array out of every cache."""

def cpu_features() -> tuple[int, ...]: ...
def describe_dlpack(
    capsule: object, /
) -> tuple[int, int, tuple[int, int, int], tuple[int, ...], tuple[int, ...], bool]:
    """Return the device's type, the address, the type's code, bits and lanes, the shape, the
    strides in elements (none if they are C's), and whether the memory is read-only."""

def forget_entropy() -> None:
    """Have this thread's next run draw other random numbers."""

def get_threads() -> int: ...
def lend_team(start: int, member: int, size: int, /) -> None:
    """Run this thread's loops through GOMP_parallel and omp_get_thread_num, until size is 0."""

def load(path: str | PathLike[str], symbol: str) -> Kernel: ...
def set_own_threads(count: int, /) -> int:
    """Give this thread's calls a count of their own, or the pool's for 0. Return the old one."""

def run_bundle(function: int, model: int, arrays: int, /) -> int:
    """Call a model's bundle by these addresses, with a poll that lets Python handle its signals."""

def set_threads(count: int) -> None: ...
def unbind(process: int, /) -> None: ...
def usable_cores(membership: str = ..., cgroup_root: str = ..., /) -> int: ...
