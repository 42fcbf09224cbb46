"""Layers that run as one kernel. Each takes the result of the one before as its first input.

The first layer's arrays and sizes keep their names, and those of the others start with "layer2_"
and so on.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hlprims.problems import dims, sizes
from hlprims.problems.caching import cached_property
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.problem import Problem
from hlprims.problems.scalar import Op
from hlprims.problems.tensor import Quantization, Tensor


@dataclass(frozen=True)
class Layer:
    op: str
    problem: Problem
    algorithm: str = "auto"
    schedule: Any = None
    isa: str = ""
    """The target whose registers the knobs in `schedule` count."""


@dataclass(frozen=True)
class Fusion(Problem):
    """Make one with `of`. The layers stay as they were posed, since only then do their shapes meet.

    So in canonical form the tensors are those of the canonical layers, but the sizes are not.
    """

    layers: tuple[Layer, ...]
    is_canonical: bool = field(default=False, kw_only=True)

    @classmethod
    def of(cls, layers: Sequence[Layer]) -> Self:
        """Leave to run time the sizes that every layer which they reach can take then."""
        axes: list[int] = []
        for layer in reversed(layers):
            problem, posed = layer.problem, sizes.symbolic(layer.problem).problem
            fixed = {s.text for axis in axes for s in dims.symbols(posed.outputs[0].shape[axis])}
            labels = map(problem.inputs[0].label, range(len(problem.inputs[0].shape)))
            axes = [a for a, k in enumerate(labels) if k in fixed or k not in problem.dynamic]
        dynamic = (prefixed(i, k) for i, each in enumerate(layers) for k in each.problem.dynamic)
        return cls(tuple(layers), dynamic=tuple(k for k in dynamic if k not in fixed))

    @cached_property
    def problems(self) -> list[Problem]:
        given = [layer.problem for layer in self.layers]
        return [problem.canonical() for problem in given] if self.is_canonical else given

    def sources(self, index: int) -> dict[str, str | float | None]:
        """Say what each of a layer's inputs is: one of ours, a number, or None for a result."""
        inputs = self.layers[index].problem.inputs
        found: dict[str, str | float | None] = {t.name: prefixed(index, t.name) for t in inputs}
        if index:
            found[inputs[0].name] = None
            if given := self._quantization(index - 1):
                names = (part.name for part in inputs[0].parameters)
                found |= zip(names, given.fixed or given.names, strict=False)
        return found

    def _quantization(self, index: int) -> Quantization | None:
        """Return that of a layer's result, which may be that of its input."""
        given = self.layers[index].problem.outputs[0].quantization
        return self._quantization(index - 1) if index and given and given.owner else given

    def _inputs(self) -> tuple[Tensor, ...]:
        tensors: list[Tensor] = []
        for index, problem in enumerate(self.problems):
            parts = {part.name for tensor in problem.inputs for part in tensor.parameters}
            own = (t for t in problem.inputs[bool(index) :] if t.name not in parts)
            # Only the last layer reads an element just where the result is written.
            is_last = index == len(self.layers) - 1
            tensors += (replace(renamed(index, t), in_place=t.in_place and is_last) for t in own)
        x = tensors[0]
        wanted = (name for i in range(1, len(self.layers)) for name in self.sources(i).values())
        if x.quantization and f"{x.name}_scale" in wanted:
            # A pool needs no scale, but a layer after it may.
            tensors[0] = replace(x, quantization=replace(x.quantization, owner=x.name))
        return tuple(tensors)

    def _outputs(self) -> tuple[Tensor, ...]:
        last = len(self.layers) - 1
        (result,) = self.problems[last].outputs
        given = result.quantization and self._quantization(last)
        return (replace(renamed(last, result), name="y", quantization=given),)

    def __str__(self) -> str:
        return ", then ".join(f"{layer.op} {layer.problem}" for layer in self.layers)

    @property
    def flops(self) -> int:
        return sum(layer.problem.flops for layer in self.layers)

    @property
    def factors(self) -> tuple[Tensor, ...]:
        """Those of the narrowest type, whose dot product may need a later target."""
        pairs = filter(None, (layer.problem.factors for layer in self.layers))
        return min(pairs, key=lambda pair: pair[0].numpy_dtype.itemsize, default=())

    @property
    def post(self) -> tuple[Op, ...]:
        return tuple(op for layer in self.layers for op in getattr(layer.problem, "post", ()))

    @property
    def row_axis(self) -> int | None:
        return self.problems[-1].row_axis

    def resized(self, sizes: Mapping[str, int]) -> Self:
        layers: list[Layer] = []
        for index, layer in enumerate(self.layers):
            problem = layer.problem
            names = {prefixed(index, label): label for label in problem.dynamic}
            own = {names[k]: sizes[k] for k in self.dynamic if k in names and k in sizes}
            if layers:
                shape = layers[-1].problem.outputs[0].shape
                handed = zip(problem.inputs[0].labels, shape, strict=False)
                own |= {label: size for label, size in handed if label in problem.dynamic}
            layers.append(replace(layer, problem=problem.resized(own)))
        return replace(self, layers=tuple(layers))

    def with_dynamic_sizes(self) -> Self:
        layers = [replace(each, problem=each.problem.with_dynamic_sizes()) for each in self.layers]
        for layer in layers:
            if sizes.symbolic(layer.problem).hidden([t.name for t in layer.problem.inputs]):
                raise ValueError(f"fused with other layers, {layer.op} needs fixed sizes")
        return self.of(layers)

    def canonical(self) -> Self:
        layers = tuple(Layer(layer.op, layer.problem) for layer in self.layers)
        return replace(self, layers=layers, is_canonical=True)

    def nominal(self) -> Self:
        return sizes.standardized(replace(self, is_canonical=False)).canonical()

    def planned(self) -> Self:
        """A band's bytes go by the example's width, since no width is typical of a large image."""
        return self.canonical()

    @cached_property
    def symbolic(self) -> list[Problem]:
        """The canonical layers, with expressions for their run-time sizes."""
        posed = sizes.Symbolic(replace(self, is_canonical=False))
        with posed.guards.recording():
            assert isinstance(posed.problem, Fusion)
            return posed.problem.canonical().problems

    def runs(self, index: int) -> list[tuple[list[int], list[int]]]:
        """Pair up the digits of a layer's result with those by which the next layer reads it.

        The two are the same bytes, but either may have merged axes. Digits count from the
        innermost, as Halide's do, and those of length 1 are left out.
        """
        tensors = self.symbolic[index].outputs[0], self.symbolic[index + 1].inputs[0]
        spans = [list(itertools.accumulate(t.extents[::-1], operator.mul)) for t in tensors]
        cut: tuple[list[list[int]], ...] = ([[]], [[]])
        for tensor, own, other, groups in zip(tensors, spans, spans[::-1], cut, strict=True):
            for digit, extent in enumerate(tensor.extents[::-1]):
                if extent != 1:
                    groups[-1].append(digit)
                    groups += [[]] * (own[digit] in other)
        return list(zip(cut[0][:-1], cut[1][:-1], strict=True))

    def shares_rows(self, index: int) -> bool:
        """Whether a band of the next layer's rows needs only a band of this one's."""
        producer, consumer = self.symbolic[index : index + 2]
        if producer.row_axis is None or consumer.row_axis is None:
            return False
        written = digits_of(producer.outputs[0], producer.row_axis)
        return (written, digits_of(consumer.inputs[0], consumer.row_axis)) in self.runs(index)


def digits_of(tensor: Tensor, axis: int) -> list[int]:
    """Return the places of an axis in storage, counted from the innermost."""
    rank = len(tensor.shape)
    return [i for i, digit in enumerate(tensor.digits[::-1]) if digit.axis == axis % rank]


def prefixed(index: int, name: str) -> str:
    """Return what the whole calls a layer's array or size. "_mb" would mark an operand's batch."""
    if not index or name in ("", PREVIOUS_OUT):
        return name
    return f"layer{index + 1}_{'batch' if name == 'mb' else name}"


def renamed(index: int, tensor: Tensor) -> Tensor:
    given = tensor.quantization
    return replace(
        tensor,
        name=prefixed(index, tensor.name),
        labels=tuple(prefixed(index, label) for label in tensor.labels),
        quantization=given and replace(given, owner=prefixed(index, given.owner)),
    )
