"""Puts a bundle's files in a folder: all of them or none, and never over anyone else's."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from hlprims.bundles import manifest
from hlprims.runtime.files import scratch_folder


class Paths(NamedTuple):
    """A bundle's files, relative to its folder."""

    header: str
    shared: str
    static: str
    cmake: str
    pkg_config: str
    cmake_version: str
    weights: str
    """Only a model has this."""
    manifest: str = manifest.FILE

    def of_kind(self, is_model: bool) -> list[str]:
        return [path for path in self if is_model or path != self.weights]


def paths(name: str) -> Paths:
    return Paths(
        f"include/{name}.h",
        f"lib/lib{name}.so",
        f"lib/lib{name}.a",
        f"lib/cmake/{name}/{name}Config.cmake",
        f"lib/pkgconfig/{name}.pc",
        f"lib/cmake/{name}/{name}ConfigVersion.cmake",
        f"share/{name}/weights.bin",
    )


def check(folder: Path, name: str, wanted: Iterable[str]) -> list[str]:
    """Refuse a folder in which the bundle has no place. Return the files of the one it replaces."""
    earlier = _earlier_files(folder, name)
    for path in wanted:
        if os.path.lexists(folder / path) and path not in earlier:
            raise FileExistsError(
                f"{folder / path} is in the way and is not part of a bundle; "
                "move it, or build into another folder"
            )
        nearest = next(above for above in (folder / path).absolute().parents if above.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"cannot build into {folder}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK):
            raise PermissionError(f"cannot build into {folder}: {nearest} is not writable")
    return earlier


def publish(folder: Path, name: str, files: Mapping[str, bytes]) -> None:
    """Write everything aside, and then swap it in by renames, which any failure undoes."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, lock)
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Closing would not be enough, since a forked child shares the lock.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        earlier = check(folder, name, files)
        aside = stack.enter_context(scratch_folder(".build", folder))
        moves = [(folder / path, aside / f"old{i}") for i, path in enumerate(earlier)]
        for i, (path, content) in enumerate(files.items()):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (aside / f"new{i}").write_bytes(content)
            moves.append((aside / f"new{i}", folder / path))
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                undo.callback(_move_back, source, target)
                os.replace(source, target)
            undo.pop_all()
    for path in set(earlier) - set(files):
        with contextlib.suppress(OSError):  # it goes only if it is empty
            (folder / path).parent.rmdir()


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        os.replace(target, source)


def _earlier_files(folder: Path, name: str) -> list[str]:
    """Go by the first words of the manifest, so that a damaged bundle can be built again."""
    try:
        with (folder / manifest.FILE).open("rb") as file:
            start = file.read(4096).decode(errors="replace")
    except OSError:
        return []
    if not (earlier := re.search(rf'"{manifest.NAME_KEY}"\s*:\s*"(\w+)"', start)):
        return []
    if earlier[1] != name:
        raise FileExistsError(
            f"{folder} holds the bundle {earlier[1]!r}, and a folder has room for one; build "
            f"{name!r} into another folder, or name it {earlier[1]!r} to replace that one"
        )
    is_model = bool(re.search(rf'"format"\s*:\s*{manifest.MODEL_FORMAT}\b', start))
    return [path for path in paths(name).of_kind(is_model) if (folder / path).is_file()]
