"""Problems on arrays of any rank and any strides, whose shapes broadcast.

A kernel sees as few axes as it can. They come in the order of memory, and neighbours that every
tensor treats alike are one. So a softmax over the last axis is a matrix, whatever its rank.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar, Self

from hlprims.problems import post as posts
from hlprims.problems import scalar
from hlprims.problems.checks import MAX_EXTENT, MAX_RANK
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor, TooLargeError, layout_words

TYPICAL_SIZE = 256
TYPICAL_TERMS = (256, 4096, 1 << 16, 1 << 20)
"""A reduced axis is planned for as the next of these, so that near sizes share a kernel."""


@dataclass(frozen=True)
class Strided(Problem):
    """Make one with `labelled`. An axis has a label in each tensor that does not broadcast it."""

    x: Tensor
    y: Tensor
    axes: tuple[int, ...] = ()
    """Those that are reduced."""
    post: scalar.Expression = ()
    is_canonical: bool = field(default=False, kw_only=True)
    rows: int | None = field(default=None, kw_only=True)
    """An axis that is merged with no other, and then neither is the batch."""

    reduces: ClassVar[bool] = True

    def __post_init__(self) -> None:
        shape = self.lead.shape
        if len(shape) > MAX_RANK + 2 * self.is_canonical:
            raise ValueError(f"{self.lead.name} has {len(shape)} axes; the limit is {MAX_RANK}")
        if math.prod(n for n in shape if n != 0) > MAX_EXTENT:
            raise TooLargeError(f"the shape {shape} is over {MAX_EXTENT} elements")
        for axis in (axis for axis in self.axes if not shape[axis]):
            raise ValueError(
                f"x has shape {shape}, so axis {axis} has size 0 and cannot be reduced"
            )
        posts.check(self.post, self.y)

    @property
    def lead(self) -> Tensor:
        """The tensor that has every axis, and whose memory gives them their order."""
        return self.x if self.reduces else self.y

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.x, *posts.operands(self.post, self.y))

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.y,)

    def __str__(self) -> str:
        x, y = self.x, self.y
        words = ["x".join(map(str, x.shape)), layout_words(x), x.type_name]
        words += [f"to {layout_words(y)}"] * (layout_words(y) != layout_words(x))
        words += [f"over {','.join(map(str, self.axes))}"] * self.reduces
        return " ".join([*words, *self._words(), *map(str, self.post)])

    def _words(self) -> list[str]:
        return []

    def labelled(self) -> Self:
        """Label the axes. Where the example has one image, any other input's batch may stay 1."""
        shape, rank = self.lead.shape, len(self.lead.shape)
        whole = [t.name for t in self.inputs if len(t.shape) == rank and t.shape[:1] == shape[:1]]

        def label(tensor: Tensor, axis: int, size: int) -> str:
            if tensor is self.y:
                is_full = axis not in self.axes or self._keeps_shape
            elif axis == 0 and shape[0] == 1 and tensor.name != whole[0]:
                return f"{tensor.name}_mb"
            else:
                is_full = (
                    size != 1 or tensor.shape[1:] == shape[1:] or (axis == 0 and shape[0] == 1)
                )
            return ("" if size != shape[axis] else f"size{axis}" if axis else "mb") * is_full

        def with_labels(tensor: Tensor) -> Tensor:
            pairs = zip(self._places(tensor), tensor.shape, strict=True)
            return replace(tensor, labels=tuple(label(tensor, *pair) for pair in pairs))

        problem = self._mapped(with_labels)
        labels = (label for tensor in problem.inputs for label in tensor.labels)
        return replace(problem, dynamic=tuple({k: None for k in labels if k.endswith("mb")}))

    def resized(self, sizes: Mapping[str, int]) -> Self:
        return self._mapped(lambda tensor: tensor.resized(sizes))

    def with_dynamic_sizes(self) -> Self:
        free = (k for axis, k in enumerate(self.lead.labels) if axis not in self._fixed())
        return replace(self, dynamic=tuple(dict.fromkeys([*self.dynamic, *free])))

    def _typical(self, label: str) -> int:
        if label not in self.lead.labels:
            return 1
        axis = self.lead.labels.index(label)
        if axis not in self.axes:
            return 1 if axis == 0 and len(self.lead.shape) > 2 else TYPICAL_SIZE
        return next((n for n in TYPICAL_TERMS if n >= self.lead.shape[axis]), TYPICAL_TERMS[-1])

    @property
    def row_axis(self) -> int | None:
        axis = self.rows or 0
        return axis if axis not in self.axes and self.x.shape == self.y.shape else None

    def with_rows(self) -> Self:
        axis = len(self.lead.shape) - 2
        has_rows = axis > 1 and axis not in self.axes and self.lead.shape[axis] > 1
        return replace(self, rows=axis) if has_rows else self

    def canonical(self) -> Self:
        if self.is_canonical:
            return self
        runs = self._runs()
        axes = tuple(i for i, run in enumerate(runs) if {*run} & {*self.axes})
        axes = axes or (runs.count([]) - 1,) * self.reduces
        dynamic = [f"axis{i}" for i, run in enumerate(runs) if any(map(self._is_dynamic, run))]
        dynamic += (label for label in self.dynamic if label.endswith("_mb"))
        changes = {"axes": axes, "dynamic": tuple(dynamic), "is_canonical": True}
        changes["rows"] = self.rows and runs.index([self.rows])
        return self._mapped(lambda tensor: self._joined(tensor, runs), **changes)

    @property
    def _keeps_shape(self) -> bool:
        return True

    def _places(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the axes of the whole problem that are a tensor's own: the last, as in NumPy."""
        rank, own = len(self.lead.shape), len(tensor.shape)
        is_slopes = any(op.name == "prelu" and op.operand is tensor for op in self.post)
        return (1,) if is_slopes and own == 1 < rank else tuple(range(rank - own, rank))

    def _apart(self) -> set[int]:
        """Return the axes that must stay as they are, whatever their size."""
        return {1} if any(t.layout in CHANNEL_BLOCKS for t in self._tensors()) else set()

    def _fixed(self) -> set[int]:
        """Return the axes whose sizes are always compiled in."""
        return self._apart()

    def _tensors(self) -> list[Tensor]:
        own = (getattr(self, each.name) for each in fields(self))
        return [t for t in (*own, *(op.operand for op in self.post)) if isinstance(t, Tensor)]

    def _mapped(self, change: Callable[[Tensor], Tensor], **more: object) -> Self:
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        tensors = {name: change(t) for name, t in own.items() if isinstance(t, Tensor)}
        post = (replace(op, operand=change(op.operand)) if op.operand else op for op in self.post)
        return replace(self, post=tuple(post), **tensors, **more)  # type: ignore[arg-type]

    def _is_dynamic(self, axis: int) -> bool:
        return self.lead.label(axis) in self.dynamic

    def _runs(self) -> list[list[int]]:
        """Return the axes that make up each canonical one, outermost first."""
        apart, lead = self._apart(), self.lead
        order = [a for a in lead.order if lead.shape[a] != 1 or self._is_dynamic(a) or a in apart]
        if any(label.endswith("_mb") for label in self.dynamic):
            apart = apart | {0}
        if self.rows:
            apart = apart | {0, self.rows}

        def joins(tensor: Tensor, outer: int, inner: int) -> bool:
            places = self._places(tensor)
            digits = [d for d in tensor.digits if tensor.label(d.axis) and places[d.axis] in order]
            pairs = (
                (places[a.axis], places[b.axis], a.has_gap) for a, b in itertools.pairwise(digits)
            )
            return (outer, inner, False) in pairs or not {outer, inner} & {
                places[d.axis] for d in digits
            }

        runs = [order[:1]] * bool(order)
        for pair in itertools.pairwise(order):
            is_alike = (pair[0] in self.axes) == (pair[1] in self.axes) and not apart & {*pair}
            if not (is_alike and all(joins(tensor, *pair) for tensor in self._tensors())):
                runs.append([])
            runs[-1].append(pair[1])
        # A kernel needs an axis to keep, and a reduction one to reduce, even of one element.
        missing = ({*order} <= {*self.axes}) + (self.reduces and not {*order} & {*self.axes})
        return [[]] * missing + runs

    def _joined(self, tensor: Tensor, runs: list[list[int]]) -> Tensor:
        """Return the same bytes with an axis for each run."""
        own = {place: axis for axis, place in enumerate(self._places(tensor)) if tensor.label(axis)}
        spans = [[own[place] for place in run if place in own] for run in runs]
        shape = tuple(math.prod(tensor.shape[axis] for axis in span) for span in spans)
        labels = [f"axis{i}" if span or tensor is self.lead else "" for i, span in enumerate(spans)]
        for i, span in enumerate(spans):
            if span and tensor.label(span[0]).endswith("_mb"):
                labels[i] = tensor.label(span[0])
        last = {span[-1]: i for i, span in enumerate(spans) if span}
        digits = [
            replace(digit, axis=last[digit.axis]) for digit in tensor.digits if digit.axis in last
        ]
        plain = Tensor(tensor.name, shape).digits
        layout = (*(plain[i] for i, span in enumerate(spans) if not span), *digits)
        return replace(tensor, shape=shape, layout=layout, labels=tuple(labels))
