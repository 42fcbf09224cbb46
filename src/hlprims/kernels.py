"""From a job to a loaded kernel: found in memory, found on disk, or compiled."""

import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hlprims.generators import workers
from hlprims.registry.job import Job
from hlprims.runtime import _native, cache, linker
from hlprims.runtime.recent import Recent
from hlprims.schedules.targets import TARGETS, Target

_loaded: Recent[_native.Kernel] = Recent(512)


def load(job: Job) -> _native.Kernel:
    job = job.nominal()
    key = _key(job)
    return _loaded.get(key) or _loaded.put(key, cache.load(key) or _compile(job, key))


def compile_all(jobs: Iterable[Job]) -> Iterator[Job]:
    """Compile on all cores whatever the jobs need and the cache lacks. Yield each job once."""
    waiting = [(job, _parts(job)) for job in jobs]
    parts = {key: part for _, needed in waiting for key, part in needed.items()}
    missing = [key for key in parts if not (_loaded.get(key) or cache.holds(key))]
    if missing:
        linker.find_linker()
    work = [(parts[key], cache.ENTRY_POINT) for key in missing]
    objects = workers.emit_all(work, _native.usable_cores())
    unfinished = set(missing)
    for job, needed in waiting:
        while not unfinished.isdisjoint(needed):
            index, object_code = next(objects)
            key = missing[index]
            # Another architecture's code can be compiled here, but neither linked nor loaded.
            if _is_native(parts[key].target):
                _loaded.put(key, _store(parts[key], key, object_code))
            unfinished.remove(key)
        yield job


def _parts(job: Job) -> dict[str, Job]:
    return {_key(part): part for part in map(Job.nominal, job.with_packings())}


def _is_native(target: Target) -> bool:
    return target.features.startswith(TARGETS["generic"].features)


def _compile(job: Job, key: str) -> _native.Kernel:
    linker.find_linker()
    from hlprims.generators import pipeline  # the only way from a call to Halide

    return _store(job, key, pipeline.emit(job, cache.ENTRY_POINT))


def _store(job: Job, key: str, object_code: bytes) -> _native.Kernel:
    return cache.store(key, linker.link(object_code), str(job))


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
