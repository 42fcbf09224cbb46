"""Records the directives that a loop nest gives, by standing in for Halide's methods as it runs.

Halide's objects cannot be taken apart in Python. So each is known by how it was reached from the
parameters of a schedule's function, or by the call that made it.
"""

import contextlib
import dataclasses
import inspect
import keyword
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import halide as hl

from hlprims.generators.loop_names import func_name

_WATCHED = (
    *(hl.Func, hl.Stage, hl.LoopLevel, hl.Pipeline, hl.Expr, hl.Var, hl.RVar, hl.FuncRef),
    *(hl.Param, hl.ImageParam, hl.OutputImageParam, hl.Dimension),
)
_OPERATORS = (
    {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"},
    {"or": "|"},
    {"xor": "^"},
    {"and": "&"},
    {"lshift": "<<", "rshift": ">>"},
    {"add": "+", "sub": "-"},
    {"mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
)
"""Python's binary operators, from those that bind least."""
_BINARY = {f"__{k}__": (sign, at) for at, row in enumerate(_OPERATORS) for k, sign in row.items()}
_REFLECTED = {f"__r{name[2:]}": name for name in _BINARY}
_OTHERS = {"__neg__": "(-{})", "__invert__": "(~{})", "__getitem__": "{}[{}]"}
PLACING = ("compute_at", "store_at", "hoist_storage")
_FORKING = ("rfactor", "specialize", "clone_in")
"""These copy the schedule as it stands, so it matters which directives come before them."""


@dataclass(frozen=True)
class Loop:
    name: str
    is_reduction: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Term:
    """Python source, with a pair of braces for each of its parts."""

    form: str
    parts: tuple["Value", ...] = ()
    binding: int = len(_OPERATORS)
    is_expression: bool = False


@dataclass(frozen=True)
class Level:
    """A loop of another Func."""

    func: "Value"
    loop: Loop


@dataclass(frozen=True, eq=False)
class Named:
    """What gets a variable: a Func, or a specialisation. A directive makes one without a source."""

    name: str
    source: Term | None = None


Value: TypeAlias = Loop | Term | Level | Named


@dataclass(eq=False)
class Directive:
    owner: Value
    """The Func, or the buffer, that it changes."""
    receiver: Value
    stage: int
    """0 for the pure definition and 1 for the first update. -1 is the Func as a whole."""
    method: str
    arguments: list[Value]
    before: list[Loop]
    """The stage's loops, innermost first."""
    after: list[Loop]
    made: Named | None = None

    def leaves(self) -> list[Value]:
        return [leaf for value in (self.receiver, *self.arguments) for leaf in leaves(value)]


def members(roots: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Yield all that can be reached from the roots, each with its path, the nearest first."""
    queue, seen = deque(roots.items()), {}
    while queue:
        path, value = queue.popleft()
        yield path, value
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if names := getattr(value, "_fields", getattr(value, "__dataclass_fields__", None)):
            queue += ((f"{path}.{n}", getattr(value, n, None)) for n in names if n[0] != "_")
        elif isinstance(value, Mapping):
            keys = (key for key in value if isinstance(key, str | int))
            queue += ((f"{path}[{literal(key)}]", value[key]) for key in keys)
        elif isinstance(value, list | tuple):
            queue += ((f"{path}[{place}]", item) for place, item in enumerate(value))


def literal(value: object) -> str:
    text = repr(value)
    return text.replace("'", '"') if isinstance(value, str) and not {*"'\""} & {*value} else text


class Recording:
    """The directives given within `with recording.watching()`, on what the roots lead to."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.roots = list(roots)
        self.directives: list[Directive] = []
        self.axes: dict[str, str] = {}
        """The path to each axis of a reduction domain, by Halide's name for it."""
        self.gap = ""
        """The first thing that could not be recorded."""
        self._funcs: dict[str, Named] = {}
        self._loops: dict[str, Loop] = {}
        self._stages: dict[Value, tuple[Value, int]] = {}
        # Each entry keeps its object alive, so that no other can take its id.
        self._known: dict[int, tuple[object, Value]] = {}
        self._reordered: set[str] = set()
        self._is_busy = False

        found = list(members(roots))
        for path, value in found:
            source = _plain(path)
            if isinstance(value, hl.Func):
                self._name(value, source)
            elif isinstance(value, hl.RDom):
                for axis in range(value.dimensions()):
                    at = f".{'xyzw'[axis]}" if axis < 4 else f"[{axis}]"
                    self.axes.setdefault(value[axis].name(), path + at)
            elif isinstance(value, _WATCHED):
                self._known.setdefault(id(value), (value, source))
        for path, func in ((path, value) for path, value in found if isinstance(value, hl.Func)):
            for update in range(func.num_update_definitions()):
                for place, axis in enumerate(func.rvars(update)):
                    self.axes.setdefault(axis.name(), f"{path}.rvars({update or ''})[{place}]")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """This changes the module `halide` for the while, so no other thread may be using it."""
        with contextlib.ExitStack() as stack:
            for owner in (hl, *_WATCHED):
                for name, member in list(vars(owner).items()):
                    if stand_in := self._stand_in(owner, name, member):
                        stack.callback(setattr, owner, name, member)
                        setattr(owner, name, stand_in)
            yield

    def _stand_in(self, owner: Any, name: str, member: object) -> object:
        is_special = name in (*_BINARY, *_REFLECTED, *_OTHERS, "__init__", "__setitem__")
        original = getattr(owner, name)
        if not inspect.isbuiltin(original) and type(member).__name__ != "instancemethod":
            return None
        if name[0] == "_" and not is_special:
            return None
        is_method = owner is not hl and not isinstance(member, staticmethod)
        prefix = "hl" if owner is hl else f"hl.{owner.__name__}"

        def stand_in(*given: Any, **named: Any) -> Any:
            if self._is_busy:
                return original(*given, **named)
            self._is_busy = True
            try:
                if is_method and name != "__init__":
                    return self._method(original, name, given, named)
                result = original(*given, **named)
                if not is_method:
                    self._learn(result, _call(f"{prefix}.{name}", self._values(given, named)))
                elif owner in (hl.Expr, hl.LoopLevel, hl.Stage):
                    self._made(given[0], prefix, self._values(given[1:], named))
                return result
            finally:
                self._is_busy = False

        return staticmethod(stand_in) if isinstance(member, staticmethod) else stand_in

    def _made(self, made: object, kind: str, arguments: list[Value]) -> None:
        match made, arguments:
            case hl.Stage(), [func]:
                self._known[id(made)] = made, func
            case hl.LoopLevel(), [func, Loop() as loop]:
                self._known[id(made)] = made, Level(func, loop)
            case _:
                self._learn(made, _call(kind, arguments))

    def _method(
        self, original: Callable[..., Any], name: str, given: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        subject = given[0]
        is_stage = isinstance(subject, hl.Func | hl.Stage)
        has_loops = is_stage and name[0] != "_" and name != "name" and hasattr(hl.Stage, name)
        receiver, *arguments = self._values(given, named)
        before = self._order(subject) if has_loops else []
        result = original(*given, **named)
        owner, stage = self._stages.get(receiver, (receiver, 0))
        call = _method_call(receiver, name, arguments)
        if isinstance(result, hl.Expr) and result.type().is_int():
            call = _folded(call)

        if name in ("__setitem__", "define_extern", "set", "apply_autoscheduler"):
            self.gap = self.gap or f"it calls {type(subject).__name__}.{name}"
        elif name == "in_":
            # A wrapper is made once, however often it is asked for, and is inlined until scheduled.
            self._name(result, call)
        elif name == "update":
            number = [*given[1:], *named.values(), 0][0]
            call = Term(f"{{}}.update({number or ''})", (receiver,))
            self._stages[call] = owner, number + 1
            self._learn(result, call)
        elif isinstance(result, hl.Func | hl.Stage) or re.match("set_|store_in|specialize", name):
            made = None
            if name in _FORKING and isinstance(result, hl.Func):
                made = self._name(result, None)
            elif name in _FORKING:
                self._stages[made := Named("case")] = owner, stage
            if result is not None:
                self._known[id(result)] = result, made or receiver
            if name in PLACING and len(arguments) == 2 and isinstance(arguments[1], Loop):
                arguments = [Level(arguments[0], arguments[1])]
            after, stage = (self._order(subject), stage) if has_loops else ([], -1)
            if name == "reorder_storage" and subject.name() not in self._reordered:
                before = [Loop(axis.name()) for axis in subject.args()]
                moved = (axis for axis in arguments if isinstance(axis, Loop))
                after = [next(moved) if axis in arguments else axis for axis in before]
            if name in ("reorder_storage", *_FORKING) and isinstance(result, hl.Func):
                self._reordered.add(result.name())
            directive = Directive(owner, receiver, stage, name, arguments, before, after, made)
            self.directives.append(directive)
        else:
            self._learn(result, call)
        return result

    def _order(self, stage: hl.Func | hl.Stage) -> list[Loop]:
        listed = (hl.Stage(stage) if isinstance(stage, hl.Func) else stage).dump_argument_list()
        names = (name.rpartition(".")[2] for name in listed.split()[1:])
        return [self._loops.get(name) or Loop(name, "$" in name) for name in names]

    def _name(self, func: hl.Func, source: Term | None) -> Named:
        return self._funcs.setdefault(func.name(), Named(func_name(func.name()), source))

    def _learn(self, result: object, source: Term) -> None:
        if isinstance(result, list | tuple):
            for place, item in enumerate(result):
                self._learn(item, Term(f"{{}}[{place}]", (source,)))
        elif type(result).__module__.startswith("halide"):
            source = dataclasses.replace(source, is_expression=isinstance(result, hl.Expr))
            self._known.setdefault(id(result), (result, source))

    def _values(self, given: Sequence[object], named: Mapping[str, object]) -> list[Value]:
        values = list(map(self._value, given))
        for key, value in named.items():
            form = f'**{{{{"{key}": {{}}}}}}' if keyword.iskeyword(key) else f"{key}={{}}"
            values.append(Term(form, (self._value(value),)))
        return values

    def _value(self, value: Any) -> Value:
        if isinstance(value, hl.Var | hl.RVar | hl.RDom):
            name = (value.x if isinstance(value, hl.RDom) else value).name()
            self._loops[name] = Loop(name, not isinstance(value, hl.Var))
            return self._loops[name]
        if isinstance(value, hl.Func) and value.name() in self._funcs:
            return self._funcs[value.name()]
        if id(value) in self._known:
            return self._known[id(value)][1]
        if hasattr(type(value), "__members__") and hasattr(hl, type(value).__name__):
            return Term(f"hl.{type(value).__name__}.{value.name}")
        if isinstance(value, list | tuple):
            ends = "[]" if isinstance(value, list) else ("(", ",)" if len(value) == 1 else ")")
            form = ", ".join(["{}"] * len(value)).join(ends)
            return Term(form, tuple(map(self._value, value)))
        if hasattr(value, "__index__") and not isinstance(value, bool):
            return Term(str(value.__index__()))
        if isinstance(value, bool | float | str | None):
            return _plain(literal(value))
        return Unknown(type(value).__name__)


class Unknown(Term):
    """An object that the roots do not lead to. Its form is the name of its type."""


def _plain(text: str) -> Term:
    return Term(text.replace("{", "{{").replace("}", "}}"))


def _call(function: str, arguments: Sequence[Value]) -> Term:
    return Term(f"{function}({', '.join(['{}'] * len(arguments))})", tuple(arguments))


def _method_call(receiver: Value, name: str, arguments: Sequence[Value]) -> Term:
    if name in _REFLECTED:
        return _method_call(arguments[0], _REFLECTED[name], [receiver])
    if name in _BINARY:
        sign, binding = _BINARY[name]
        # Comparisons would chain, so they are bracketed on either side.
        left, right = _within(receiver, max(binding, 1)), _within(arguments[0], binding + 1)
        return Term(f"{{}} {sign} {{}}", (left, right), binding)
    form = _OTHERS.get(name) or _call(f"{{}}.{name}", arguments).form
    return Term(form, (_within(receiver, len(_OPERATORS)), *arguments))


def _folded(term: Term) -> Term:
    """Leave out the integer arithmetic that this problem's numbers make idle."""
    match term.form, term.parts:
        case ("{} * {}" | "{} // {}", (Term() as x, Term("1"))) | (
            "{} * {}",
            (Term("1"), Term() as x),
        ):
            return x.parts[0] if x.form == "({})" and isinstance(x.parts[0], Term) else x
        case "{} - {}", (Term("{} + {}", (Term() as x, Term(a))), Term(b)):
            if (a + b).isdigit() and (rest := int(a) - int(b)) >= 0:
                return _method_call(x, "__add__", [Term(str(rest))]) if rest else x
    return term


def _within(value: Value, binding: int) -> Value:
    return Term("({})", (value,)) if isinstance(value, Term) and value.binding < binding else value


def leaves(value: Value) -> Iterator[Value]:
    """Yield a value, and all that it is made from."""
    yield value
    match value:
        case Term(parts=parts):
            pass
        case Level(func, loop):
            parts = (func, loop)
        case Named(source=Term() as source):
            parts = (source,)
        case _:
            parts = ()
    for part in parts:
        yield from leaves(part)
