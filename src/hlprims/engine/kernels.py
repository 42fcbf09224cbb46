"""From a job to a loaded kernel: found in memory, found on disk, or compiled."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from hlprims.engine import cache
from hlprims.generators import digests
from hlprims.generators.importing import halide_version, import_halide
from hlprims.generators.job import FusedJob, Job
from hlprims.runtime import _native, cpu, linker, locks

_OUR_DIGEST = digests.as_imported(Job)
_compiling: dict[str, threading.RLock] = {}
"""A lock for each kernel that is being compiled, so that other threads wait for it."""


def load(job: Job) -> _native.Kernel:
    return _load(job.nominal(), _emit_here)


def count_missing(jobs: Iterable[Job]) -> int:
    """Return how many kernels the jobs need that the cache lacks."""
    return sum(not cache.holds(key) for key in {key for job in jobs for key in _parts(job)})


def compile_all(jobs: Iterable[Job]) -> Iterator[Job]:
    """Compile on all cores whatever the jobs need and the cache lacks. Yield each job once."""
    waiting = [(job, _parts(job)) for job in jobs]
    parts = {key: part for _, needed in waiting for key, part in needed.items()}
    with locks.no_fork:
        from hlprims.generators.workers import Workers
    with Workers() as workers:

        def build(part: Job) -> object:
            # Another architecture's code can be compiled here, but neither linked nor loaded.
            if part.target.architecture.name == cpu.MACHINE:
                return _load(part, workers.emit)
            return workers.emit(part, cache.ENTRY_POINT)

        builds = {key: workers.submit(build, p) for key, p in parts.items() if not cache.holds(key)}
        for job, needed in waiting:
            for key in needed.keys() & builds.keys():
                builds[key].result()
            yield job


@dataclass(frozen=True)
class _Order:
    """A kernel's key, with the means to make it."""

    key: str
    job: Job = field(compare=False)
    emit: Callable[[Job, str], bytes] = field(compare=False)


def _load(job: Job, emit: Callable[[Job, str], bytes]) -> _native.Kernel:
    key = _key(job)
    with _compiling.setdefault(key, locks.new()):
        kernel = _loaded(_Order(key, job, emit))
        _compiling.pop(key, None)
        return kernel


@functools.lru_cache(maxsize=512)
def _loaded(order: _Order) -> _native.Kernel:
    if kernel := cache.load(order.key):
        return kernel
    linker.find_linker()
    library = linker.link(order.emit(order.job, cache.ENTRY_POINT))
    if not _is_as_on_disk(order.job):
        return cache.open_in_memory(order.key, library)
    return cache.store(order.key, library, str(order.job))


def _is_as_on_disk(job: Job) -> bool:
    """Another process, or a late import, compiles the files as they are now, whatever the key."""
    if isinstance(job, FusedJob):
        return all(map(_is_as_on_disk, job.layers))
    kinds: list[type] = [type(job.problem), type(job.knobs)]
    outside = [kind for kind in kinds if digests.digest_of(kind)]
    is_ours = all(digests.as_imported(k) in job.digest for k in outside if digests.has_file(k))
    return is_ours and not any(digests.is_edited(kind) for kind in [*outside, Job])


def _parts(job: Job) -> dict[str, Job]:
    return {_key(part): part for part in map(Job.nominal, job.with_packings())}


def _emit_here(job: Job, name: str) -> bytes:
    with locks.no_fork:  # Halide and the loop nests are imported on the way.
        import_halide()
        from hlprims.generators import pipeline  # the only way from a call to Halide

        return pipeline.emit(job, name)


def _key(job: Job) -> str:
    """Hash the inputs of a compile. Its output depends on what the process compiled before."""
    return hashlib.sha256(f"{_toolchain()} {job!r}".encode()).hexdigest()[:32]


@functools.cache
def _toolchain() -> str:
    with locks.no_fork:  # This imports a parser.
        halide = halide_version()
    return f"{_OUR_DIGEST} {halide} {os.environ.get('HL_LLVM_ARGS')}"
