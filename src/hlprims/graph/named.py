"""A model's inputs and outputs, by name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import arrays
from hlprims.problems.checks import one_of, whole


class Named(NamedTuple):
    """An input or an output. A size that is free is a range, a name, or None."""

    name: str
    shape: tuple[Any, ...] | None
    dtype: str

    def is_fixed(self, first_axis: int = 0) -> bool:
        return self.shape is not None and all(isinstance(n, int) for n in self.shape[first_axis:])

    def is_bounded(self) -> bool:
        return self.shape is not None and all(isinstance(n, int | range) for n in self.shape)

    def check(self, shape: tuple[Any, ...]) -> None:
        if self.shape is None:
            return
        message = f"{self.name!r} has shape {shape}, but the model takes {self.shape}"
        if len(shape) != len(self.shape):
            raise ValueError(message)
        for axis, (size, stated) in enumerate(zip(shape, self.shape, strict=True)):
            allowed = range(stated, stated + 1) if isinstance(stated, int) else stated
            if isinstance(allowed, range) and size not in allowed:
                raise ValueError(f"{message}: axis {axis} must be {text_of(allowed)}")


def text_of(size: int | range) -> str:
    sizes = size if isinstance(size, range) else range(size, size + 1)
    steps = f" in steps of {sizes.step}" * (sizes.step > 1)
    return f"{sizes[0]} to {sizes[-1]}{steps}" if sizes[1:] else str(sizes[0])


def describe(inputs: Sequence[Named], outputs: Sequence[Named]) -> str:
    sides = (("input ", inputs), ("output", outputs))
    return "\n".join(
        f"{side} {n.name!r}: {n.dtype} {n.shape}" for side, named in sides for n in named
    )


def checked_inputs(wanted: Sequence[Named], given: Mapping[str, Any]) -> list[NDArray[Any]]:
    """Return the arrays in order, or say which has the wrong name, type or shape."""
    names = [each.name for each in wanted]
    if not isinstance(given, Mapping):
        raise TypeError(
            f"the inputs must be a dict with the keys {names}, not {type(given).__name__}"
        )
    for name in given:
        one_of("the name of an input", name, names)
    found = []
    for each in wanted:
        if each.name not in given:
            raise ValueError(f"the input {each.name!r} is missing; the model takes {names}")
        array = arrays.as_array(each.name, given[each.name])
        arrays.dtype_of(each.name, array, [each.dtype])
        each.check(array.shape)
        found.append(np.asarray(array, each.dtype))  # in this machine's order of bytes
    return found


def with_shapes(inputs: Sequence[Named], shapes: Mapping[str, Any]) -> tuple[Named, ...]:
    if not isinstance(shapes, Mapping):
        raise TypeError(f'shapes must be a dict such as {{"x": (1, 3, 224, 224)}}, not {shapes!r}')
    named = {each.name: each for each in inputs}
    for name, given in shapes.items():
        one_of("the name of an input", name, named)
        if not isinstance(given, list | tuple):
            raise TypeError(
                f"the shape of {name!r} must be a tuple of ints, ranges and None, not {given!r}"
            )
        stated = dict(enumerate(named[name].shape or ()))
        shape = tuple(
            stated.get(axis) if size is None else _checked_size(f"a size of {name!r}", size)
            for axis, size in enumerate(given)
        )
        named[name].check(shape)
        named[name] = named[name]._replace(shape=shape)
    return tuple(named.values())


def with_shared_sizes(stated: Sequence[Named], given: Sequence[Named]) -> list[Named]:
    """Give a size that is still a name what another input has been given for that name."""
    pairs = (
        zip(a.shape or (), b.shape or (), strict=False) for a, b in zip(stated, given, strict=True)
    )
    known = {old: new for each in pairs for old, new in each if isinstance(old, str) and old != new}
    return [i._replace(shape=i.shape and tuple(known.get(n, n) for n in i.shape)) for i in given]


def _checked_size(name: str, size: Any) -> int | range:
    if not isinstance(size, range):
        return whole(name, size, 0)
    if not size or size.step < 0:
        raise ValueError(f"{name} must be a range that rises and is not empty")
    return size if whole(name, size[0], 0) < whole(name, size[-1], 0) else size[0]
