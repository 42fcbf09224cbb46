"""Digests of source code, by which the cache tells an edited primitive from the one it compiled."""

import dataclasses
import functools
import hashlib
import os
import sys
from pathlib import Path

from hlprims.schedules.custom import pickled

_COMPILED = ("problems", "algorithms", "schedules", "generators")
"""Imports point down, so no other folder of hlprims has a say in a kernel's code."""


def digest_of(kind: type) -> str:
    """Return a digest of a class from outside hlprims and the code around it. Ours have none."""
    if kind.__module__.startswith("hlprims."):
        return ""
    if hidden := [field.name for field in dataclasses.fields(kind) if not field.repr]:
        raise TypeError(f"{kind.__name__}.{hidden[0]} needs a repr, by which its kernels are known")
    if not has_file(kind):
        # A notebook has no file, but its classes pickle together with all the functions they use.
        return hashlib.sha256(pickled(kind)).hexdigest()
    return f"{sys.modules[kind.__module__].__file__} {kind.__qualname__} {as_imported(kind)}"


def is_edited(kind: type) -> bool:
    """Whether the files have changed since, so that a compile may have seen either version."""
    return has_file(kind) and as_imported(kind) != _source_digest(kind)


@functools.cache
def as_imported(kind: type) -> str:
    """The first call settles the answer, so it must follow the import of the class."""
    return _source_digest(kind)


def has_file(kind: type) -> bool:
    return os.path.isfile(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _source_digest(kind: type) -> str:
    """Hash the package that defines a class or, if it is in none, its file and those beside it."""
    module = sys.modules[kind.__module__]
    package = sys.modules[(module.__package__ or kind.__module__).partition(".")[0]]
    if hasattr(package, "__path__"):
        parts = _COMPILED if package.__name__ == "hlprims" else ("",)
        folders = (os.path.join(root, part) for root in package.__path__ for part in parts)
        walks = (os.walk(folder, followlinks=True) for folder in folders)
        paths = [
            os.path.join(at, name) for walk in walks for at, _, names in walk for name in names
        ]
    else:
        paths = list(map(str, Path(str(module.__file__)).parent.iterdir()))
    digest = hashlib.sha256()
    for path in sorted(path for path in paths if path.endswith(".py") and os.path.isfile(path)):
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()
