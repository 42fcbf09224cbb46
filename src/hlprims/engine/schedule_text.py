"""Schedules as they are written in a flag, a bundle's description or a generator's parameter."""

import functools
import re
import runpy
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from hlprims.engine import literals
from hlprims.engine.registry import PRIMITIVES
from hlprims.problems.checks import one_of
from hlprims.schedules.custom import CustomSchedule, Schedule, for_any_target
from hlprims.schedules.knobs import Knobs

Wanted: TypeAlias = Schedule | Mapping[str, Any]
"""A schedule, or new values for some of the knobs that the rule chooses."""

FORMS = '"source", FILE:NAME, or knobs such as pixels=6,vectors=2 or ConvSchedule(6, 2)'
KNOBS = r"\w+\(.*\)|\w+ *=[\w =,]+"
FILE_AND_NAME = r".+:\w+"


def read(given: Any, folder: Path = Path()) -> Wanted:
    """Return what a text means, or else a schedule as it is. A file is looked for in `folder`."""
    if not isinstance(given, str):
        return checked(given)
    if re.fullmatch(KNOBS, text := given.strip()):
        kinds = {kind.__name__: kind for each in PRIMITIVES.values() for kind in each.schedules}
        if text.endswith(")"):
            return checked(literals.read(text, kinds))
        return checked(literals.read(f"knobs({text})", {"knobs": dict}))
    if re.fullmatch(FILE_AND_NAME, text):
        return from_file(text, folder)
    return None if text == "default" else checked(text)


def checked(given: Any) -> Wanted:
    """Return a schedule in a form that pickles."""
    if isinstance(given, Knobs | CustomSchedule | None) or given == "source":
        return given  # type: ignore[no-any-return]
    if isinstance(given, Mapping):
        return dict(given)
    if isinstance(given, str):
        raise ValueError(f"a schedule must be {FORMS}, not {given!r}")
    if isinstance(given, type) or not callable(given):
        raise TypeError(f'a schedule must be knobs, a function or "source", not {given!r}')
    return CustomSchedule(given)


def from_file(text: str, folder: Path = Path()) -> CustomSchedule | Knobs:
    """Run a Python file, and return the schedule that it has under a name."""
    path, _, name = text.rpartition(":")
    if not path:
        raise ValueError(f"expected FILE:NAME, such as mine.py:schedule, not {text!r}")
    if not (file := folder / Path(path).expanduser()).is_file():
        raise ValueError(f"there is no file {str(file)!r}")
    defined = _blamed(runpy.run_path, text, str(file))(str(file))
    if not (names := [key for key in defined if not key.startswith("__")]):
        raise ValueError(f"{str(file)!r} defines nothing")
    found = checked(defined[one_of(f"a name in {path}", name, names)])
    if isinstance(found, CustomSchedule):
        return replace(found, function=_blamed(found.function, text, str(file)))
    if not isinstance(found, Knobs):
        raise TypeError(f"{text} must be a function, a CustomSchedule or knobs, not {found!r}")
    return found


def elsewhere(wanted: Wanted) -> Schedule:
    """Return what is left of a schedule on other targets than the one whose registers it counts."""
    return None if isinstance(wanted, Mapping) else for_any_target(wanted)


def _blamed(function: Callable[..., Any], source: str, file: str) -> Callable[..., Any]:
    """A file's code may raise anything, and a command reports that in one line."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            # Pickled code loses its file's name, but its globals keep it.
            frames = traceback.walk_tb(error.__traceback__)
            lines = [f", line {n}," for at, n in frames if at.f_globals.get("__file__") == file]
            place = source + "".join(lines[-1:])
            raise ValueError(f"{place} raised {type(error).__name__}: {error}") from error

    return run
