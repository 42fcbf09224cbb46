"""Joins the pipelines of fused layers, each of which is defined just as it is alone."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import halide as hl

from hlprims.algorithms.base import Inputs, Size
from hlprims.algorithms.forms.dtypes import halide_type
from hlprims.generators import pipeline, storage
from hlprims.generators.job import FusedJob
from hlprims.problems import dims, sizes
from hlprims.problems.fusion import Fusion, digits_of, prefixed
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.schedules.fusion.nest import LayerStages


@dataclass(frozen=True)
class _Pipeline(pipeline.Pipeline):
    def require_formulas(self, owner: Any) -> None:
        """Every buffer is already tied to the sizes that it follows from."""


def define(job: FusedJob) -> pipeline.Pipeline:
    problem, last = job.problem, len(job.layers) - 1
    parameters = {tensor.name: storage.parameter(tensor) for tensor in job.inputs}
    funcs = [
        storage.output(replace(layer.outputs[0], name="y" if i == last else f"layer{i + 1}"))
        for i, layer in enumerate(job.layers)
    ]
    buffers = {**parameters, "y": funcs[-1].output_buffer()}
    value = _evaluator(problem, buffers)
    origin = next(b for b in reversed(buffers.values()) if b.dimensions()).dim(0).min()

    layers = []
    for index, (layer, posed) in enumerate(zip(job.layers, problem.symbolic, strict=True)):
        sources, lengths = [], sizes.examples(posed)
        known = {k: hl.i32(value(lengths[k])) for k in layer.problem.dynamic if k in lengths}
        own = [*layer.inputs, *layer.outputs[: index == last]]
        origins = problem.sources(index) | {layer.outputs[0].name: "y"}
        for tensor in own:
            if isinstance(name := origins[tensor.name], str):
                # An operand's batch may be 1 at one call, and the result's at the next.
                batches = [label for label in known if label.endswith("_mb")]
                known |= storage.dynamic_sizes(tensor, buffers[name], batches)
                storage.constrain(buffers[name], tensor, known)
        for tensor in layer.inputs:
            if isinstance(name := origins[tensor.name], str):
                is_banded = index < last and not tensor.packed
                source = buffers[name]
                sources.append(_within_rows(source, tensor, layer.problem) if is_banded else source)
            elif name is None:
                sources.append(_handed_on(funcs[index - 1], tensor, problem, index - 1, value))
            else:
                sources.append(_constant(tensor, name))
        sized = Inputs({}, known, {}, origin, threads=pipeline.THREADS)
        part = pipeline.connect(layer, sources, [funcs[index]], sized)
        extents = list(map(value, posed.outputs[0].extents[::-1])) * (index < last)
        nest = functools.partial(pipeline.schedule, part)
        (out,) = part.outputs
        layers.append(
            LayerStages(part.stages, out.func, layer.knobs, known, out, posed, extents, nest)
        )
    stages = job.knobs.definition(problem).algorithm(problem, layers)
    return _Pipeline(job, list(parameters.values()), stages, part.outputs, {})


def _evaluator(problem: Fusion, buffers: Mapping[str, Any]) -> Callable[[int], Size]:
    """Return a function from a size to its value, which it finds from the buffers' extents."""
    posed = [
        (prefixed(index, tensor.name), tensor)
        for index, layer in enumerate(problem.symbolic)
        for tensor in layer.inputs[bool(index) :]
        if not tensor.label(0).endswith("_mb")
    ]
    known: dict[int, hl.Expr] = {}
    for name, tensor in (*posed, ("y", problem.symbolic[-1].outputs[0])):
        if name in buffers and buffers[name].dimensions() == len(tensor.digits):
            for i, extent in enumerate(tensor.extents[::-1]):
                known.setdefault(extent, buffers[name].dim(i).extent())
    lines = ((dims.affine(size), extent) for size, extent in known.items())
    symbols = {k.label: (n - k.offset) // k.factor for k, n in lines if k and k.divisor == 1}

    def value(size: int) -> Size:
        if isinstance(size, dims.Dim) and size in known:
            return known[size]
        for atom in (atom for atom in dims.symbols(size) if atom.text not in symbols):
            raise ValueError(f"fused, these layers cannot leave {atom.text} to run time")
        return dims.evaluate(size, lambda atom: symbols[atom.text], pipeline.OPERATIONS)

    return value


def _handed_on(
    result: hl.Func, tensor: Tensor, problem: Fusion, index: int, value: Callable[[int], Size]
) -> hl.Func:
    """Return a layer's result as the buffer that the next one expects, of the same bytes."""
    written = problem.symbolic[index].outputs[0].extents[::-1]
    read = problem.symbolic[index + 1].inputs[0].extents[::-1]
    digits = [hl.Var(f"digit{i}") for i in range(len(read))]
    place: list[Any] = [0] * len(written)
    for (*inner, outermost), given in problem.runs(index):
        offset = digits[given[-1]]
        for digit in given[-2::-1]:
            offset = offset * value(read[digit]) + digits[digit]
        for digit in inner:
            place[digit], offset = offset % value(written[digit]), offset // value(written[digit])
        place[outermost] = offset
    func = hl.Func(f"layer{index + 2}_input")
    func[tuple(digits)] = hl.reinterpret(halide_type(tensor), result[tuple(place)])
    return func


def _within_rows(buffer: hl.ImageParam, tensor: Tensor, problem: Problem) -> Any:
    """Clamp the rows of an image. Halide overestimates those that bands with a halo read."""
    rank, axis = len(tensor.shape), problem.row_axis
    if rank < 3 or rank != len(problem.outputs[0].shape):
        return buffer
    place = [hl.Var(f"digit{i}") for i in range(len(tensor.digits))]
    rows, func = digits_of(tensor, -2 if axis is None else axis), hl.Func(f"{tensor.name}_rows")
    index = (hl.clamp(v, 0, buffer.dim(i).max()) if i in rows else v for i, v in enumerate(place))
    func[tuple(place)] = buffer[tuple(index)]
    return func


def _constant(tensor: Tensor, number: float) -> hl.Func:
    func, place = hl.Func(tensor.name), [hl.Var(f"digit{i}") for i in range(len(tensor.digits))]
    func[tuple(place)] = hl.cast(halide_type(tensor), hl.f32(number))
    return func
