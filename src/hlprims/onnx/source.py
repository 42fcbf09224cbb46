"""Translates an ONNX graph into ours."""

import copy
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Self

import onnx
from numpy.typing import NDArray

from hlprims.graph.ir import Graph, Origin, UnsupportedError, Value, constant, name_nodes
from hlprims.graph.model import Model
from hlprims.graph.ops.effects import collecting_effects, current_scope
from hlprims.graph.planner import Source
from hlprims.graph.samples import calibrated
from hlprims.onnx import ends, files, halves
from hlprims.onnx.ends import end_of
from hlprims.onnx.nodes import Body, Node, Reader, Stored
from hlprims.onnx.operators import OPERATORS, operator_of
from hlprims.onnx.operators.containers import Thing, tensor, tensors_of
from hlprims.onnx.operators.control import Subgraph
from hlprims.onnx.operators.table import Fixed, Known
from hlprims.onnx.selection import selected
from hlprims.problems import guards

MAX_FOLDED_BYTES = 8 << 30
"""Of all the constants that are worked out from others, beyond twice the weights."""


def compile(
    source: Any,
    shapes: Mapping[str, Sequence[int | range | None]] | None = None,
    dtype: str = "float32",
    algorithm: str = "auto",
    *,
    outputs: Sequence[str] | None = None,
    schedules: Mapping[str, Any] | str | None = None,
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Return a model that is ready to run, from an ONNX file's path, its bytes or a `ModelProto`.

    `shapes` gives sizes that the file leaves free, by the input's name: each an int, a `range`,
    or None for any. `dtype` is that of the products: "float32", "bfloat16", "int16" or "int8".
    Inputs and outputs stay float32. `algorithm` is that of the convolutions. `schedules` has
    what `schedule=` takes, by the names of layers in the report, or is "source" for all layers.
    `outputs` names any of the graph's values, in place of its own outputs.
    For convolutions to run in int8, `calibration` gives samples of the inputs, which are read once.
    """
    read = OnnxSource(source, outputs)
    kind = model_of(read)
    precision = calibrated(kind, read, shapes, dtype, calibration)
    return kind(read, shapes, precision, algorithm, schedules=schedules)


def model_of(source: "OnnxSource") -> type[Model]:
    return Model if all(end.is_plain for end in (*source.taken, *source.given)) else _ListModel


class _ListModel(Model):
    """A sequence is a list of arrays, and an empty optional is None."""

    def __init__(self, source: "OnnxSource", *arguments: Any, **options: Any) -> None:
        super().__init__(source, *arguments, **options)
        self._taken, self._given, shaped = (
            source.taken,
            source.given,
            {i.name: i for i in self.inputs},
        )
        self.inputs = tuple(shaped[e.tensor.name] if e.is_plain else e.named for e in self._taken)
        self.outputs = tuple(end.named for end in self._given)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        results = iter(super().run(inputs))
        return [end.result(results) for end in self._given]

    def _call(self, inputs: Mapping[str, Any]) -> Any:
        is_mapping = isinstance(inputs, Mapping)
        return super()._call(ends.arrays_for(self._taken, inputs) if is_mapping else inputs)


class OnnxSource(Source):
    defaults: dict[str, onnx.ValueInfoProto]

    def __init__(self, source: Any, outputs: Sequence[str] | None = None) -> None:
        model, path = files.read(source)
        self.metadata = files.metadata_of(model)
        model = model if outputs is None else selected(model, outputs)
        reader = Reader(model, path)
        self.body, self.store = reader.body(), reader.store
        listed, weights = model.graph.input, self.body.constants
        self.taken = [end_of(each) for each in listed if each.name not in weights]
        self.inputs = ends.ports_of(self.taken)
        halves.mark(self.body, found := {i.name for i in self.inputs if i.dtype == "float16"})
        self.given = list(map(end_of, model.graph.output))
        for i, end in enumerate(self.given):
            if end.tensor.name in found and not end.tensor.dtype:
                self.given[i] = end._replace(tensor=end.tensor._replace(dtype="float16"))
        self.outputs = ends.ports_of(self.given)
        if missing := self.body.reads - {each.name for each in self.inputs}:
            raise ValueError(f"nothing in the model computes {min(missing, key=str)!r}")
        # A part of the ModelProto would keep all of it in memory, and a copy does not.
        self.defaults = {each.name: copy.deepcopy(each) for each in listed if each.name in weights}
        cases = (body for node in self.body.every_node() for body in node.branches)
        self.branched = {node.name for body in cases for node in body.nodes}
        plain = {end.tensor.name: end.tensor.dtype for end in self.taken if end.is_plain}
        self._needed = _settings(self.body, plain)
        self.settings = [each.name for each in self.inputs if each.name in self._needed]

    def replace_weights(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        own = self.store.arrays()
        for name, array in arrays.items():
            stored = self.body.constants[name]
            old = own[stored.place]
            dtype = "float16" if stored.is_half else old.dtype
            if (array.shape, array.dtype) != (old.shape, dtype):
                raise ValueError(
                    f"the initialiser {name!r} is {dtype} of shape {old.shape}, and cannot be "
                    f"replaced by {array.dtype} of shape {array.shape}"
                )
            place = self.store.add(array.astype(old.dtype, copy=False))
            self.body.constants[name] = replace(stored, place=place)

    def taking(self, names: Collection[str]) -> Self:
        other = copy.copy(self)
        other.taken = [*self.taken, *(end_of(self.defaults[name]) for name in names)]
        other.inputs = ends.ports_of(other.taken)
        other.settings = [each.name for each in other.inputs if each.name in self._needed]
        kept = {name: each for name, each in self.body.constants.items() if name not in names}
        other.body = replace(self.body, constants=kept)
        return other

    def translate(
        self, shapes: Sequence[tuple[int, ...]], settings: Mapping[str, NDArray[Any]]
    ) -> Graph:
        inputs = [Value(shape, each.dtype) for each, shape in zip(self.inputs, shapes, strict=True)]
        values = {each.name: value for each, value in zip(self.inputs, inputs, strict=True)}
        values |= {name: constant(array) for name, array in settings.items()}
        held = map(halves.held, values.values())
        things = {end.tensor.name: end.read(held) for end in self.taken}
        with collecting_effects() as effects:
            results = _Translation(self.store.arrays()).body(self.body, things)
        pairs = zip(self.given, results, strict=True)
        return Graph(inputs, [value for end, y in pairs for value in end.written(y)], effects)


class _Translation:
    def __init__(self, weights: Sequence[NDArray[Any]]) -> None:
        self.weights = weights
        self.spare_bytes = MAX_FOLDED_BYTES + 2 * sum(array.nbytes for array in weights)

    def body(self, body: Body, values: MutableMapping[str, Thing]) -> list[Thing]:
        values.update({name: self._attribute(stored) for name, stored in body.constants.items()})
        effects = current_scope().effects
        for node in body.nodes:
            guards.current().latest, earlier = 0, len(effects)
            try:
                results = self._node(node, values)
            except (ArithmeticError, IndexError, TypeError, ValueError) as error:
                kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
                raise kind(f"{node.operator} {node.name!r}: {error}") from error
            made = [value for result in results for value in tensors_of(result)]
            name_nodes([*made, *effects[earlier:]], Origin(node.name, node.operator))
            values.update(zip(node.outputs, results, strict=False))
        return [values[name] for name in body.outputs]

    def _node(self, node: Node, values: MutableMapping[str, Thing]) -> Sequence[Thing]:
        inputs = [values[name] if name else None for name in node.inputs]
        outer = sorted({name for body in node.branches for name in body.reads})
        attributes = {
            name: self._subgraph(each, outer) if isinstance(each, Body) else self._attribute(each)
            for name, each in node.attributes.items()
        }
        results: Sequence[Thing] | None = None
        if node.registered:
            results = node.registered([x and tensor(x) for x in inputs], _decoded(attributes))
        if results is None:
            if node.operator not in OPERATORS:
                raise UnsupportedError("its registered function declines this form")
            context = {"opset": node.opset, "outputs": node.outputs, "is_half": node.is_half}
            around = [values[name] for name in outer]
            results = operator_of(node.operator, node.opset)(
                inputs, attributes, around=around, **context
            )
        if any(node.outputs[len(results) :]):
            raise UnsupportedError(f"only the first {len(results)} of its outputs can be computed")
        folded = (v.data for v in results if isinstance(v, Value) and v.data is not None)
        self.spare_bytes -= sum(array.nbytes for array in folded if array.base is None)
        if self.spare_bytes < 0:
            raise ValueError(
                f"the model's folded constants pass the limit of {MAX_FOLDED_BYTES >> 30} GiB"
            )
        return results

    def _subgraph(self, body: Body, outer: Sequence[str]) -> Subgraph:
        def translated(given: Sequence[Thing]) -> list[Thing]:
            own = dict(zip(body.inputs, given[: len(given) - len(outer)], strict=True))
            return self.body(body, dict(zip(outer, given[len(own) :], strict=True)) | own)

        return translated

    def _attribute(self, value: Any) -> Any:
        return constant(self.weights[value.place]) if isinstance(value, Stored) else value


def _decoded(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def text(item: Any) -> Any:
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    return {k: list(map(text, v)) if isinstance(v, list) else v for k, v in attributes.items()}


def _settings(body: Body, inputs: Mapping[str, str]) -> set[str]:
    """Return the values that must be known to plan the model, such as a Resize's scales.

    So are flags that choose between branches, since each branch then has a plan of its own.
    """
    needed, conditions = set[str](), set[str]()
    for node in reversed(list(body.every_node())):
        for found in (needed, conditions):
            if node.operator not in ("Shape", "Size") and found & ({*node.outputs} - {""}):
                found.update(node.inputs[:1] if node.operator == "CastLike" else node.reads)
        if node.operator in OPERATORS:
            function = operator_of(node.operator, node.opset)
            needed.update(function.annotated(node.inputs, Fixed))
            # Only integers can become symbols.
            given = inputs.keys() & function.annotated(node.inputs, Known)
            needed.update(name for name in given if "int" not in inputs[name])
        conditions.update(node.inputs * (node.operator == "If"))
    flags = conditions & inputs.keys()
    return (needed | (flags if all(inputs[name] == "bool" for name in flags) else set())) - {""}
