"""Locks that survive a fork, whose child has only the thread that forked."""

# These two lock before a fork too, and the last to register locks first. So they come before
# `no_fork`, whose holder may still need them.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import subprocess
import threading
import weakref
from collections.abc import Sequence
from typing import Any

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()


def new() -> threading.RLock:
    """Return a reentrant lock that is free in a forked child, unless the forking thread holds it.

    The holder's work stops wherever it was, so it must publish its result in one assignment.
    """
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _free_abandoned() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_abandoned)

no_fork = threading.RLock()
"""A fork waits for this. Hold it over work that a child cannot start again, such as an import."""
os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)


def spawn(command: Sequence[str | os.PathLike[str]], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a program. A child that was forked meanwhile would keep its pipes from ever ending."""
    with no_fork:
        return subprocess.Popen(command, **options)
