"""Writes what a loop nest did as a Python file of plain Halide directives."""

import itertools
import keyword
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields

import halide as hl

from hlprims import schedules
from hlprims.generators import pipeline
from hlprims.generators.job import Job
from hlprims.generators.loop_names import loop_name
from hlprims.generators.pruning import tidied
from hlprims.generators.recording import (
    PLACING,
    Directive,
    Level,
    Loop,
    Named,
    Recording,
    Term,
    Unknown,
    Value,
    literal,
)
from hlprims.schedules.knobs import Knobs

WIDTH = 100
INDENT = " " * 4
MAX_INLINE = 36
"""The characters of an expression that needs no variable. Two such fit in a line."""
STRING = r"""(["'])(?:\\.|[^\\])*?\1"""
TAILS = {
    "hl.TailStrategy.GuardWithIf": "GUARD",
    "hl.TailStrategy.RoundUp": "ROUND_UP",
    "hl.TailStrategy.ShiftInwards": "SHIFT",
}


def recorded(job: Job) -> tuple[pipeline.Pipeline, Recording]:
    """Schedule the job's pipeline, and note each directive."""
    defined = pipeline.define(job.nominal())
    recording = Recording({"stages": defined.stages, **pipeline.offered(defined)})
    try:
        with recording.watching():
            return pipeline.schedule(defined), recording
    except hl.HalideError as error:
        raise RuntimeError(f"Halide refused the schedule: {str(error).strip()}") from error


def written(job: Job, recording: Recording) -> str:
    """Return the source of a function `schedule` that does the same, and carries the knobs."""
    directives = tidied(recording.directives)
    unknown = (leaf for d in directives for leaf in d.leaves() if isinstance(leaf, Unknown))
    gap = recording.gap or next((f"it uses its own {leaf.form}" for leaf in unknown), "")
    if gap:
        raise ValueError(f"the schedule cannot be written as directives: {gap}")
    body = _Body(recording, directives).lines() or ["pass"]
    named = set(re.findall(r"(?<![\w.\"])\w+", "\n".join(body)))
    parameters = [name for name in recording.roots if name == "stages" or name in named]
    imported, knobs = _knobs(job.knobs)
    about = (
        f"Problem: {type(job.problem).__name__} {job.problem}",
        f"Algorithm: {job.algorithm}, for {job.target.name}. Schedule: {job.origin}.",
    )
    lines = [
        *(f"# {line}" for part in about for line in textwrap.wrap(part, WIDTH - 2)),
        *["import halide as hl", ""] * ("hl" in named),
        *(imported, "", ""),
        f"def schedule({', '.join(parameters)}):",
        *(line and INDENT + line for line in body),
        *("", "", "# The knobs choose the algorithm, and how its inputs are packed and read."),
        *_wrapped(f"schedule.knobs = {knobs}", WIDTH),
    ]
    return "\n".join(lines) + "\n"


def _knobs(knobs: Knobs) -> tuple[str, str]:
    kind = type(knobs)
    module = schedules.__name__ if getattr(schedules, kind.__name__, None) is kind else None
    values = ", ".join(f"{f.name}={literal(getattr(knobs, f.name))}" for f in fields(knobs))
    return f"from {module or kind.__module__} import {kind.__name__}", f"{kind.__name__}({values})"


class _Body:
    """The loops come first. Anything else gets its variable just before its first use."""

    def __init__(self, recording: Recording, directives: Sequence[Directive]) -> None:
        self._axes, self._directives = recording.axes, directives
        self._taken = {"hl", *recording.roots, *TAILS.values(), *keyword.kwlist}
        self._names: dict[object, str] = {}
        self._lines: list[str] = []
        self._tails: dict[str, str] = {}

    def lines(self) -> list[str]:
        loops = self._loops()
        for _, block in itertools.groupby(self._directives, lambda directive: directive.owner):
            self._lines.append("")
            for _, chain in itertools.groupby(block, _chain):
                self._add_chain(list(chain))
        lines = [*loops, *_assignments(self._tails.items()), *self._lines]
        return lines[1:] if lines[:1] == [""] else lines

    def _loops(self) -> list[str]:
        found = (leaf for d in self._directives for leaf in d.leaves() if isinstance(leaf, Loop))
        pure, axes, split = {}, {}, {}
        for loop in sorted(found, key=lambda loop: loop.is_reduction):
            if (key := (loop.name, loop.is_reduction)) in self._names:
                continue
            name, path = loop_name(loop.name), self._axes.get(loop.name)
            if loop.name == "__outermost":
                self._names[key] = "hl.Var.outermost()"
            elif not loop.is_reduction:
                pure[self._name(key, name, f"{name}_")] = loop.name
            elif path:
                owner = re.findall(r"\.(?!rvars)(\w\w+)", f".{path}")[-1]
                axes[self._name(key, name, f"{owner}_{name}")] = path
            else:
                split[self._name(key, name, f"r_{name}")] = f"hl.RVar({literal(loop.name)})"
        by_path = sorted(axes.items(), key=lambda pair: list(self._axes.values()).index(pair[1]))
        return [*_vars(pure), *_assignments(by_path), *_assignments(split.items())]

    def _add_chain(self, chain: Sequence[Directive]) -> None:
        receiver, calls = self._text(chain[0].receiver), list(map(self._call, chain))
        if made := chain[0].made:
            receiver = f"{self._name(made, made.name)} = {receiver}"
        lines = [receiver + calls[0]]
        for call in calls[1:]:
            if len(INDENT + lines[-1] + call) <= WIDTH:
                lines[-1] += call
            else:
                lines.append(receiver + call)
        self._lines += (part for line in lines for part in _wrapped(line))

    def _call(self, directive: Directive) -> str:
        method, arguments = directive.method, directive.arguments
        if method in PLACING and isinstance(level := arguments[0], Level):
            arguments = [level.func, level.loop]
        elif method == "compute_at" and arguments == [Term("hl.LoopLevel.root()")]:
            method, arguments = "compute_root", []
        match method, arguments:
            case "split", [_, _, Loop() as inner, Term(is_expression=True) as factor, *_]:
                if factor not in self._names:
                    self._bind(factor, self._inline(factor), f"{self._text(inner)}_extent")
        return f".{method}({', '.join(map(self._text, arguments))})"

    def _text(self, value: Value) -> str:
        match value:
            case Loop(name, is_reduction):
                return self._names[name, is_reduction]
            case Level(func, loop):
                return f"hl.LoopLevel({self._text(func)}, {self._text(loop)})"
            case Named(name, Term() as source) if value not in self._names:
                return self._bind(value, self._inline(source), name, f"{name}_func")
            case Term(form) if form in TAILS:
                self._tails[TAILS[form]] = form
                return TAILS[form]
            case Term() if value not in self._names:
                text = self._inline(value)
                is_long = value.is_expression and len(text) > MAX_INLINE
                return self._bind(value, text, "size") if is_long else text
        return self._names[value]

    def _inline(self, term: Term) -> str:
        texts = list(map(self._text, term.parts))
        is_name = term.form == "({})" and texts[0].isidentifier()
        return texts[0] if is_name else term.form.format(*texts)

    def _bind(self, key: object, text: str, *wishes: str) -> str:
        name = self._name(key, *wishes)
        self._lines += _wrapped(f"{name} = {text}")
        return name

    def _name(self, key: object, *wishes: str) -> str:
        names = [re.sub(r"\W|^(?=\d)", "_", wish) for wish in wishes]
        numbered = (f"{names[0]}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain(names, numbered) if name not in self._taken)
        self._taken.add(name)
        self._names[key] = name
        return name


def _chain(directive: Directive) -> object:
    """Return what is equal for directives that can follow one another in a statement."""
    is_last = directive.made or directive.method == "specialize_fail"
    return directive if is_last or not isinstance(directive.owner, Named) else directive.receiver


def _vars(names: dict[str, str]) -> Iterator[str]:
    def line(pairs: Sequence[tuple[str, str]]) -> str:
        left, right = zip(*pairs, strict=True)
        function = "vars" if len(pairs) > 1 else "Var"
        return f"{', '.join(left)} = hl.{function}({literal(' '.join(right))})"

    return _filled(names.items(), line)


def _assignments(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    return _filled(pairs, lambda some: " = ".join(map(", ".join, zip(*some, strict=True))))


def _filled(
    pairs: Iterable[tuple[str, str]], line: Callable[[Sequence[tuple[str, str]]], str]
) -> Iterator[str]:
    """Yield lines that each take as many of the pairs as fit."""
    some: list[tuple[str, str]] = []
    for pair in pairs:
        if some and len(INDENT + line([*some, pair])) > WIDTH:
            yield line(some)
            some = []
        some.append(pair)
    if some:
        yield line(some)


def _wrapped(line: str, width: int = WIDTH - len(INDENT)) -> list[str]:
    """Put the arguments of a call that is too long on lines of their own."""
    call = re.fullmatch(r"((?:[^(]|(?<=\.update)\()*\()(.*)\)", line)
    if len(line) <= width or not call:
        return [line]
    # A line must not end within a string, so its spaces are hidden meanwhile.
    text = re.sub(STRING, lambda string: string[0].replace(" ", "\0"), call[2])
    parts = textwrap.wrap(text, width - len(INDENT), break_long_words=False, break_on_hyphens=False)
    return [call[1], *(INDENT + part.replace("\0", " ") for part in parts), ")"]
