"""A problem as a model's report gives it, which says all that decides its kernel.

The notation of `problems/notation.py` comes first. Words follow, which stand for the primitive's
options. Whatever those cannot say is given as fields of the problem such as `.b.layout=ba`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from hlprims.engine import literals, schedule_text
from hlprims.engine.registry import Primitive
from hlprims.problems import post as posts
from hlprims.problems.checks import one_of, whole
from hlprims.problems.notation import MAX_TEXT, VERBOSE, Layer
from hlprims.problems.problem import Problem
from hlprims.problems.scalar import FUNCTIONS, Op
from hlprims.problems.sizes import examples
from hlprims.problems.strided import Strided
from hlprims.problems.tensor import (
    LAYOUTS,
    Digit,
    Quantization,
    Tensor,
    layout_words,
    parse_order,
)
from hlprims.problems.window import Axis

Phrases = Mapping[str, Mapping[str, str]]
"""For each pattern, the options or the fields that it sets. The key ":" adds a further shape."""

PHRASES: dict[str, Phrases] = {}
"""Those that the `__str__` of a primitive's problem writes, by the primitive's name."""
SETTINGS = {"algorithm": "auto", "schedule": None, "pitches": (), "planned_at": ()}
"""The fields of a recipe that the text may give too, with their defaults."""

_RECORDS = {kind.__name__: kind for kind in (Axis, Digit, Op, Quantization, Tensor)}
_LAST = ("labels", "dynamic")
"""These fields follow from shapes, and so are set after those."""
_LONGEST_PHRASE = 12


def layer_of(text: str) -> Layer:
    """Return the part that is in benchdnn's notation, with the name by which to show the whole."""
    head, words = _split(text)
    return Layer(head, f"{head} {words}") if words else Layer.parse(head)


def grouped(primitive: Primitive, arguments: Sequence[str]) -> list[str]:
    """Put the words that a shell has taken apart back with their problems."""
    texts, owed = list[str](), 0
    for place, argument in enumerate(arguments):
        if texts and owed <= 0:
            rest = " ".join(arguments[place : place + _LONGEST_PHRASE]).rstrip("'")
            owed = _phrase(primitive, rest)[0]
        # A misspelt word must fail its problem, and not pass for another one.
        is_word = bool(texts and _split(texts[-1])[1] and re.match(r"[A-Za-z_]+($|[(=])", argument))
        if owed > 0 or is_word:
            texts[-1] += f" {argument}"
        else:
            texts.append(argument)
        owed -= len(argument) + 1
    return texts


def read(
    primitive: Primitive, text: str, options: Mapping[str, Any]
) -> tuple[Problem, dict[str, Any]]:
    """Return the problem, and any `SETTINGS`. Options that are not at their defaults hold."""
    head, words = _split(text)
    if not words or not (primitive.is_built_in or _phrase(primitive, words)[0]):
        return primitive.problem(Layer.parse(text).text, **options), {}
    try:
        said = _said(primitive, words)
        own = {key: said.pop(key) for key in primitive.options if key in said}
        for key, value in options.items():
            if not isinstance(value, bool | str):
                own[key] = [*own.get(key, ()), *value]
            elif value != primitive.options[key].default:
                own[key] = value
        shapes = f"{head}:{said.pop(':')}" if ":" in said else head
        settings = {key: said.pop(key) for key in SETTINGS if key in said}
        problem = _with_fields(primitive.parse(shapes, **_defaults(primitive) | own), said)
        return problem, {key: _setting(key, value, problem) for key, value in settings.items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{primitive.name} problem {text!r}: {error}") from None


def written(primitive: Primitive, problem: Problem, settings: Mapping[str, Any]) -> str:
    """Return the shortest text that we find of which `read` makes this problem again."""
    post = getattr(problem, "post", ()) if primitive.is_built_in else ()
    usual = str(problem).removesuffix(" ".join(map(str, post))).split()
    usual = ["1"] * str(problem).startswith(" ") + usual  # A scalar's shape has no text.
    chain = list(map(posts.written, post))

    def completed(words: list[str]) -> list[str] | None:
        """Return the words with the fields that they lack, or None if they mean another problem."""
        try:
            for is_last in (False, True):
                near = read(primitive, " ".join(words + chain), {})[0]
                found = _differences(near, problem, "")
                words = words + [k for k in found if _is_last(k.partition("=")[0]) == is_last]
            return words if read(primitive, " ".join(words + chain), {})[0] == problem else None
        except (LookupError, TypeError, ValueError):  # A user's `parse` may not take its own text.
            return None

    best = completed(usual) or completed(usual[:1])
    # A problem's own text may leave out a flag, as that of a product does its bias.
    for flag in (key for key, value in _defaults(primitive).items() if value is False):
        other = best != usual and completed([*usual, flag])
        if other and (not best or len(" ".join(other)) < len(" ".join(best))):
            best, usual = other, [*usual, flag]
    words = ["fixed" if word == ".dynamic=()" else word for word in best or usual]
    for key, value in (pair for pair in settings.items() if pair[1] != SETTINGS[pair[0]]):
        is_pairs = isinstance(value, tuple)
        text = ",".join(f"{k}:{n}" for k, n in value) if is_pairs else literals.written(value)
        words.append(f"{key}={text}")
    return " ".join(words + chain)


def _split(text: str) -> tuple[str, str]:
    """A name, a repeat count and a line of a log may hold spaces too, but have no words."""
    text = text.strip().strip("'")
    found = re.fullmatch(r'([^\s"*nN]+)\s+([^*].*)', text, re.DOTALL)
    if not found or VERBOSE.search(text) or len(text) > MAX_TEXT:
        return text, ""
    return found[1].lower(), " ".join(found[2].split())


def _defaults(primitive: Primitive) -> dict[str, Any]:
    return {key: option.default for key, option in primitive.options.items()}


def _phrase(primitive: Primitive, words: str) -> tuple[int, dict[str, str]]:
    """Return the length of the phrase that the words start with, or 0, and what it sets."""
    phrases = {**PHRASES.get(primitive.name, {}), "fixed": {".dynamic": "()"}}
    phrases |= {key: {key: "true"} for key, value in _defaults(primitive).items() if value is False}
    if "post" in primitive.options:
        phrases[rf"(?:{'|'.join(FUNCTIONS)})(?:\([^()]*\))?"] = {"post": r"\g<0>"}
    for pattern, settings in phrases.items():
        if (found := re.match(f"(?:{pattern})(?= |$)", words)) and found.end():
            return found.end(), {found.expand(k): found.expand(v) for k, v in settings.items()}
    if found := re.match(r"([\w.]+)=(\w+\([^()]*\)(?= |$)|\S*)", words):
        return found.end(), {found[1]: found[2]}
    return 0, {}


def _said(primitive: Primitive, words: str) -> dict[str, Any]:
    said, defaults = dict[str, Any](), _defaults(primitive)
    while words:
        length, settings = _phrase(primitive, words)
        if not length:
            raise ValueError(f"{words.split()[0]!r} is no layout, type, post-op or option of it")
        for key, value in settings.items():
            if key[0] not in ".:":
                one_of("a key", key, [*defaults, *SETTINGS])
            if isinstance(default := defaults.get(key, ""), str):
                said[key] = value
            elif isinstance(default, bool):
                said[key] = one_of(key, value, ("true", "false")) == "true"
            else:
                said[key] = [*said.get(key, ()), value]
        words = words[length + 1 :]
    return said


def _setting(key: str, text: str, problem: Problem) -> Any:
    if key == "algorithm":
        return text
    if key == "schedule":
        if re.fullmatch(schedule_text.FILE_AND_NAME, text):
            raise ValueError("a problem's text runs no file; give FILE:NAME as its schedule")
        return schedule_text.read(text)
    maps = [t.name for t in problem.inputs + problem.outputs if t.layout == "channels_last"]
    names = maps if key == "pitches" else [k for k in examples(problem) if k in problem.dynamic]
    pairs = (part.partition(":") for part in text.split(","))
    return tuple((one_of(f"a name in {key}", k, names), whole(k, int(n), 0)) for k, _, n in pairs)


def _is_last(path: str) -> bool:
    return any(name in _LAST for name in path.split("."))


def _with_fields(problem: Problem, texts: Mapping[str, str]) -> Problem:
    first, last = (
        [(path.split(".")[1:], text) for path, text in texts.items() if _is_last(path) == is_last]
        for is_last in (False, True)
    )
    problem = _changed(problem, first)
    problem = problem.labelled() if first and isinstance(problem, Strided) else problem
    changed: Problem = _changed(problem, last)
    return changed


def _changed(part: Any, changes: Sequence[tuple[list[str], str]]) -> Any:
    """Make all changes to a record at once, since it checks its fields against each other."""
    for text in (text for path, text in changes if not path):
        new = literals.read(text, _RECORDS)
        kind = next((k for k in (int | float, tuple, str) if isinstance(part, k)), object)
        if not (new is None or isinstance(new, kind)):
            raise TypeError(f"{text!r} cannot stand for {literals.written(part)}")
        part = new
    if not (changes := [(path, text) for path, text in changes if path]):
        return part
    own = _parts(part)
    for name in {one_of("a field", path[0], own): None for path, _ in changes}:
        inner = [(path[1:], text) for path, text in changes if path[0] == name]
        if isinstance(part, Tensor) and name == "layout":
            rank = len(_changed(part.shape, [(p[1:], t) for p, t in changes if p[0] == "shape"]))
            own[name] = _changed_layout(part, inner, rank)
        else:
            own[name] = _changed(own[name], inner)
    return tuple(own.values()) if isinstance(part, tuple) else replace(part, **own)


def _changed_layout(tensor: Tensor, changes: Sequence[tuple[list[str], str]], rank: int) -> Any:
    layout = tensor.layout
    for text in (text for path, text in changes if not path):
        layout = text if text in LAYOUTS else parse_order(text, rank)
    if inner := [(path, text) for path, text in changes if path]:
        return _changed(Tensor("", (1,) * rank, layout).digits, inner)
    return layout


def _parts(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return {str(place): item for place, item in enumerate(record)}
    return {each.name: getattr(record, each.name) for each in fields(record) if each.init}


def _differences(near: Any, wanted: Any, path: str) -> Iterator[str]:
    """Yield the words that turn one record into another."""
    is_nested = is_dataclass(wanted) or (
        isinstance(wanted, tuple) and wanted and all(map(is_dataclass, wanted))
    )
    if is_nested and type(near) is type(wanted) and _parts(near).keys() == _parts(wanted).keys():
        for (name, old), new in zip(_parts(near).items(), _parts(wanted).values(), strict=True):
            if isinstance(wanted, Tensor) and name == "layout":
                yield from _layout_differences(near, wanted, f"{path}.layout")
            else:
                yield from _differences(old, new, f"{path}.{name}")
    elif near != wanted:
        text = literals.written(wanted)
        yield f"{path}={text[1:-1] if isinstance(wanted, tuple) and wanted else text}"


def _layout_differences(near: Tensor, wanted: Tensor, path: str) -> Iterator[str]:
    if near.layout == wanted.layout:
        return
    if isinstance(wanted.layout, str):
        yield f"{path}={wanted.layout}"
        return
    pitched = tuple(Digit(digit.axis, pitch=digit.pitch) for digit in wanted.digits)
    yield f"{path}={(text := layout_words(replace(wanted, layout=pitched)))}"
    # An order that has a name reads as that name, unless one of its digits is set.
    is_named = isinstance(parse_order(text, len(pitched)), str)
    yield from list(_differences(pitched, wanted.digits, path)) or [f"{path}.0.gap=0"] * is_named
