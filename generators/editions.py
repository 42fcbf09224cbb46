"""Digests of source code, by which the cache tells an edited primitive from the one it compiled."""

import functools
import hashlib
import os
import sys
from pathlib import Path

from hlprims.schedules.custom import pickled


def edition_of(kind: type) -> str:
    """Return a digest of the code around a class, which is empty for one of our own."""
    if kind.__module__.startswith("hlprims."):
        return ""
    if getattr(sys.modules.get(kind.__module__), "__file__", None):
        return source_digest(kind)
    # A notebook has no file, but its classes pickle together with all the functions they use.
    return hashlib.sha256(pickled(kind)).hexdigest()


@functools.cache
def source_digest(kind: type) -> str:
    """Hash the package that defines a class or, if it is in none, its file and those beside it."""
    module = sys.modules[kind.__module__]
    package = sys.modules[(module.__package__ or kind.__module__).partition(".")[0]]
    if hasattr(package, "__path__"):
        walks = (os.walk(folder, followlinks=True) for folder in package.__path__)
        paths = [Path(at, name) for walk in walks for at, _, names in walk for name in names]
    else:
        paths = list(Path(str(module.__file__)).parent.iterdir())
    digest = hashlib.sha256()
    for path in sorted(path for path in paths if path.suffix == ".py" and path.is_file()):
        digest.update(path.read_bytes())
    return digest.hexdigest()
