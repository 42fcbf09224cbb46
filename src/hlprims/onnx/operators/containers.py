"""Sequences and optionals, and how they pass through branches and loops as plain tensors."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops.effects import checkpoint
from hlprims.graph.ops.sequences import Common, Listed, Packed, Tensors, common, packed
from hlprims.problems import dims, guards


@dataclass(frozen=True)
class Maybe:
    """An optional. A tensor is held as a sequence of at most one."""

    is_there: Value
    held: Tensors
    is_tensor: bool


Thing: TypeAlias = Value | Tensors | Maybe


def tensor(thing: Thing) -> Value:
    if not isinstance(thing, Value):
        raise ValueError("it has a sequence or an optional where it needs a tensor")
    return thing


def maybe(thing: Thing) -> Maybe:
    if isinstance(thing, Value):
        return Maybe(constant(True), Listed(thing.dtype, [thing]), is_tensor=True)
    return thing if isinstance(thing, Maybe) else Maybe(constant(True), thing, is_tensor=False)


def tensors_of(thing: Thing) -> list[Value]:
    match thing:
        case Maybe(is_there, held):
            return [is_there, *tensors_of(held)]
        case Listed(_, items, whole):
            return [*items, *(tensors_of(whole) if whole else ())]
        case Packed(_, data, table):
            return [data, table]
    return [thing]


def _with_tensors(thing: Any, new: Iterator[Value]) -> Any:
    match thing:
        case Maybe(_, held):
            return replace(thing, is_there=next(new), held=_with_tensors(held, new))
        case Listed(dtype, items, whole):
            return Listed(dtype, [next(new) for _ in items], whole and _with_tensors(whole, new))
        case Packed(shape):
            return Packed(shape, next(new), next(new))
    return next(new)


def passed_in(things: Sequence[Thing]) -> tuple[list[Value], Callable[..., list[Thing]]]:
    """Return the tensors of what a subgraph only reads, and how to put its own in their place."""

    def prepared(thing: Any) -> Any:
        """Packing it within a loop would take as long as the sequence, for each of its items."""
        if isinstance(thing, Maybe):
            return replace(thing, held=prepared(thing.held))
        is_packable = isinstance(thing, Listed) and len({item.ndim for item in thing.items}) == 1
        return replace(thing, packed=packed(thing)) if is_packable else thing

    def restored(values: Sequence[Value]) -> list[Thing]:
        new = iter(values)
        return [_with_tensors(thing, new) for thing in ready]

    ready = list(map(prepared, things))
    return [value for thing in ready for value in tensors_of(thing)], restored


class _Form(NamedTuple):
    """What holds of a result in either branch, or in every iteration."""

    is_tensor: bool
    is_optional: bool
    dtype: str
    ranks: tuple[int, ...] | None = None
    """Those of the items, if there are always so many."""
    shapes: tuple[Common, ...] = ()
    """What the items of each rank have in common."""

    @property
    def is_plain(self) -> bool:
        return self.is_tensor and not self.is_optional


class _WidenedError(Exception):
    """A subgraph has given a result that the forms so far do not cover."""


class Forms:
    """Takes apart the results that several subgraphs must give alike, and puts them together."""

    def __init__(self) -> None:
        self._forms: list[_Form] = []
        self._stage = guards.current().stages

    def settled(self, work: Callable[[], Sequence[Thing]]) -> Sequence[Thing]:
        """Forms only widen, and each can do so but a few times."""
        undo = checkpoint()
        while True:
            try:
                return work()
            except _WidenedError:
                undo()

    def flat(self, things: Sequence[Thing]) -> list[Value]:
        old, new = self._forms, list(map(self._form, things))
        if old and len(old) != len(new):
            raise ValueError(f"its subgraphs give {len(new)} values where {len(old)} are needed")
        self._forms = list(map(_joined, old or new, new))
        if old and self._forms != old:
            raise _WidenedError
        return [value for pair in zip(things, self._forms, strict=True) for value in _parts(*pair)]

    def restored(self, values: Sequence[Value]) -> tuple[list[Thing], list[Value]]:
        """Also return the values that are left over."""
        left = iter(values)
        return [_whole(form, left) for form in self._forms], list(left)

    def _form(self, thing: Thing) -> _Form:
        def outside(shape: Common) -> Common:
            """A size that a subgraph binds means nothing there."""
            return tuple(None if n is None or dims.stage(n) > self._stage else n for n in shape)

        held = (whole := maybe(thing)).held
        ranks = tuple(item.ndim for item in held.items) if isinstance(held, Listed) else None
        shapes = (outside(x.shape) for x in (held.items if isinstance(held, Listed) else [held]))
        return _Form(whole.is_tensor, whole is thing, held.dtype, ranks, tuple(shapes))


def _joined(a: _Form, b: _Form) -> _Form:
    if a.is_plain and b.is_plain:
        return a  # Branches and loops see to these themselves.
    if a.is_tensor != b.is_tensor or len({a.dtype, b.dtype} - {""}) > 1:
        raise UnsupportedError("its subgraphs give sequences or optionals of other types")
    ranks, shapes = a.ranks if a.ranks == b.ranks else None, dict[int | None, Common]()
    for shape in itertools.chain(a.shapes, b.shapes):
        key = None if ranks is None else len(shape)
        shapes[key] = common(shapes.get(key, shape), shape)
    is_optional = a.is_optional or b.is_optional
    return _Form(a.is_tensor, is_optional, a.dtype or b.dtype, ranks, (*shapes.values(),))


def _parts(thing: Thing, form: _Form) -> list[Value]:
    whole = maybe(thing)
    if form.ranks is None:
        held = whole.held if whole.held.dtype else Listed(form.dtype, [])
        parts = tensors_of(packed(held, len(form.shapes[0])))
    else:
        parts = list(whole.held.items)  # type: ignore[union-attr]
    return [ops.reshape(whole.is_there, [])] * form.is_optional + parts


def _whole(form: _Form, parts: Iterator[Value]) -> Thing:
    if form.is_plain:
        return next(parts)
    is_there = next(parts) if form.is_optional else None
    if form.ranks is None:
        held: Tensors = Packed(form.shapes[0], next(parts), next(parts))
    else:
        held = Listed(form.dtype, [next(parts) for _ in form.ranks])
    return Maybe(is_there, held, form.is_tensor) if is_there else held
