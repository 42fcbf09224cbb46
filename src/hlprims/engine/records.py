"""Records from a user's files, which msgspec checks against their annotations."""

import re
from typing import Any

from hlprims.runtime import locks

_WORDS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "an int",
    "object": "a table",
    "str": "a string",
}


def checked(value: Any, kind: Any, name: str = "") -> Any:
    """Return the value as a `kind`, such as a dataclass, or say which part of `name` is wrong."""
    with locks.no_fork:
        import msgspec  # A call that reads no record should not wait for this.

    if isinstance(value, set | frozenset):  # msgspec would take it for a list.
        raise TypeError(f"{name} cannot be a set, which has no order")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
    place = f"{name}{path.rstrip('`')}".lstrip(".")
    if found := re.fullmatch("Expected `(.*)`, got `(.*)`", message):
        wanted, given = (
            " or ".join(_WORDS.get(word, word) for word in kinds.split(" | "))
            for kinds in found.groups()
        )
        raise TypeError(f"{place or 'it'} must be {wanted}, not {given}")
    message = re.sub("Object missing required field `(.*)`", r"\1 is missing", message)
    raise ValueError(f"{place}: {message}" if place else message)
