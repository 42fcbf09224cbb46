"""From a job to a loaded kernel: found in memory, found on disk, or compiled."""

import functools
import hashlib
import importlib.metadata
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hlprims.generators.importing import import_halide
from hlprims.generators.workers import Workers
from hlprims.registry.job import Job
from hlprims.runtime import _native, cache, linker
from hlprims.runtime.recent import Recent
from hlprims.schedules.targets import TARGETS, Target

_loaded: Recent[_native.Kernel] = Recent(512)
_compiling: dict[str, threading.RLock] = {}
"""A lock for each kernel that is being compiled, so that other threads wait for it."""
os.register_at_fork(after_in_child=_compiling.clear)


def load(job: Job) -> _native.Kernel:
    return _load(job.nominal(), _emit_here)


def compile_all(jobs: Iterable[Job]) -> Iterator[Job]:
    """Compile on all cores whatever the jobs need and the cache lacks. Yield each job once."""
    waiting = [(job, _parts(job)) for job in jobs]
    parts = {key: part for _, needed in waiting for key, part in needed.items()}
    with Workers() as workers:

        def build(part: Job) -> object:
            # Another architecture's code can be compiled here, but neither linked nor loaded.
            if _is_native(part.target):
                return _load(part, workers.emit)
            return workers.emit(part, cache.ENTRY_POINT)

        builds = {
            key: workers.submit(build, part)
            for key, part in parts.items()
            if not (_loaded.get(key) or cache.holds(key))
        }
        for job, needed in waiting:
            for key in needed.keys() & builds.keys():
                builds[key].result()
            yield job


def _load(job: Job, emit: Callable[[Job, str], bytes]) -> _native.Kernel:
    key = _key(job)
    if kernel := _loaded.get(key):
        return kernel
    with _compiling.setdefault(key, threading.RLock()):
        if not (kernel := _loaded.get(key) or cache.load(key)):
            linker.find_linker()
            kernel = cache.store(key, linker.link(emit(job, cache.ENTRY_POINT)), str(job))
        _loaded.put(key, kernel)
        _compiling.pop(key, None)
        return kernel


def _parts(job: Job) -> dict[str, Job]:
    return {_key(part): part for part in map(Job.nominal, job.with_packings())}


def _is_native(target: Target) -> bool:
    return target.features.startswith(TARGETS["generic"].features)


def _emit_here(job: Job, name: str) -> bytes:
    import_halide()
    from hlprims.generators import pipeline  # the only way from a call to Halide

    return pipeline.emit(job, name)


def _key(job: Job) -> str:
    """Hash the inputs of a compile. Its output depends on what the process compiled before."""
    return hashlib.sha256(f"{_toolchain()} {job!r}".encode()).hexdigest()[:32]


@functools.cache
def _toolchain() -> str:
    digest = hashlib.sha256()
    for folder in ("algorithms", "generators", "problems", "registry", "schedules"):
        for source in sorted((Path(__file__).parent / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    halide = importlib.metadata.version("halide")
    return f"{digest.hexdigest()} {halide} {os.environ.get('HL_LLVM_ARGS')}"
