"""The surface that the manual shows, which may only grow. `make api` adds what is new."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import halide as hl
import pytest

from hlprims import cli
from hlprims.algorithms import base, conv

ROOT = Path(__file__).parent.parent
PINNED = ROOT / "tests/data/api.txt"
MANUAL = ("README.md", "docs/*.md", "examples/*.py", "notebooks/*.ipynb")
MODULES = [
    "hlprims",
    "hlprims.post",
    "hlprims.schedules",
    "hlprims.explore",
    "hlprims.extend",
    "hlprims.onnx",
]
TORCH_MODULES = ["hlprims.torch", "hlprims.torch.functional"]
MADE_BY_US = {
    "Model",
    "UnsupportedError",
    "Plan",
    "Optimized",
    "Result",
    "Results",
    "Code",
    "Tuned",
    "WrongResultError",
}
"""Classes whose constructors are not public."""


def parameters(function):
    """Yield each parameter with its default, and its position if that can be relied on."""
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        position = f"{place}:" if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) else ""
        default = "=..." if inspect.isfunction(p.default) else f"={p.default!r}"
        yield f"{position}{stars}{p.name}{'' if p.default is p.empty else default}"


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


def stages():
    """Yield what the manual's schedule functions name."""
    yield base.__name__, [name for name, value in vars(base).items() if isinstance(value, hl.Var)]
    yield (
        f"{conv.__name__}.DirectStages",
        [f".{f.name}" for f in dataclasses.fields(conv.DirectStages)],
    )


def surface(of_torch):
    pairs = [pair for m in (TORCH_MODULES if of_torch else MODULES) for pair in surface_of(m)]
    pairs += [] if of_torch else [*flags_of(cli.parser()), *stages()]
    return {name: [i.replace(" ", "") for i in items if i != "--help"] for name, items in pairs}


def shown(found):
    """Keep, of a class's members, those that the manual names as code."""
    pages = (path.read_text() for pattern in MANUAL for path in ROOT.glob(pattern))
    text = "".join(page for page in pages if not page.startswith("<!-- `make pages`"))
    named = set(re.findall(r"(?:\.|`|def )(\w+)", text))
    return {k: [i for i in items if i[0] != "." or i[1:] in named] for k, items in found.items()}


def pinned(of_torch):
    lines = map(str.split, PINNED.read_text().splitlines())
    return {name: items for name, *items in lines if name.startswith("hlprims.torch") == of_torch}


def missing(wanted, found):
    changed = [f"{k} {i}" for k in wanted.keys() & found for i in wanted[k] if i not in found[k]]
    return [name for name in wanted if name not in found] + changed


@pytest.mark.parametrize("of_torch", [False, pytest.param(True, marks=pytest.mark.torch)])
def test_the_surface_is_the_pinned_one(of_torch):
    if of_torch:
        pytest.importorskip("torch")
    assert missing(pinned(of_torch), surface(of_torch)) == [], "these were released"
    assert missing(shown(surface(of_torch)), pinned(of_torch)) == [], (
        "if these are meant, `make api`"
    )


if __name__ == "__main__":
    now = surface(False) | surface(True)
    assert not (gone := missing(pinned(False) | pinned(True), now)), gone
    old, new = pinned(False) | pinned(True), shown(now)
    kept = {k: [i for i in now[k] if i in new[k] or i in old.get(k, ())] for k in now}
    PINNED.write_text("".join(" ".join([name, *items]) + "\n" for name, items in kept.items()))
