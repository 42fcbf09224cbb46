"""The public surface, which may grow but never shrink or change. `make api` adds what is new."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

from hlprims import cli

PINNED = Path(__file__).parent / "data/api.txt"
MODULES = ["hlprims", "hlprims.post", "hlprims.schedules", "hlprims.explore"]
MADE_BY_US = {"Plan", "Result", "Results", "Code", "Tuned", "WrongResultError"}
"""Classes whose constructors are not public."""


def parameters(function):
    """Yield each parameter with its default, and its position if that can be relied on."""
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        position = f"{place}:" if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) else ""
        yield f"{position}{stars}{p.name}" + ("" if p.default is p.empty else f"={p.default!r}")


def surface_of(module):
    for name in importlib.import_module(module).__all__:
        value = getattr(importlib.import_module(module), name)
        items = [] if not callable(value) or name in MADE_BY_US else list(parameters(value))
        # A schedule's fields are public, and the methods that its rule uses are not.
        if inspect.isclass(value) and module != "hlprims.schedules":
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            members = {*vars(value), *(field.name for field in fields)}
            items += sorted(f".{member}" for member in members if not member.startswith("_"))
        yield f"{module}.{name}", items


def flags_of(parser, command="hlprims"):
    yield command, [f for action in parser._actions for f in action.option_strings if f[1] == "-"]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from flags_of(child, f"{command}/{name}")


def surface():
    names = [pair for module in MODULES for pair in surface_of(module)]
    pairs = [*names, *flags_of(cli.parser())]
    return {name: [i.replace(" ", "") for i in items if i != "--help"] for name, items in pairs}


def pinned():
    return {name: items for name, *items in map(str.split, PINNED.read_text().splitlines())}


def missing(wanted, found):
    lost = [name for name in wanted if name not in found]
    return lost + [
        f"{k} {i}" for k in wanted.keys() & found for i in wanted[k] if i not in found[k]
    ]


def test_nothing_that_was_released_is_gone():
    assert missing(pinned(), surface()) == []


def test_nothing_became_public_by_accident():
    assert missing(surface(), pinned()) == []


if __name__ == "__main__":
    test_nothing_that_was_released_is_gone()
    PINNED.write_text("".join(" ".join([k, *items]) + "\n" for k, items in surface().items()))
