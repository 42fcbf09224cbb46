"""Translates an ONNX graph into ours."""

import copy
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Self

import onnx
from numpy.typing import NDArray

from hlprims.graph.ir import Graph, Origin, UnsupportedError, Value, constant, name_nodes
from hlprims.graph.model import Model
from hlprims.graph.named import Named
from hlprims.graph.ops.effects import collecting_effects, current_scope
from hlprims.graph.planner import Source
from hlprims.onnx import files, halves
from hlprims.onnx.nodes import Body, Node, Reader, Stored
from hlprims.onnx.operators import OPERATORS, operator_of
from hlprims.onnx.operators.control import Subgraph
from hlprims.onnx.operators.table import Fixed, Known
from hlprims.onnx.selection import selected
from hlprims.problems import guards
from hlprims.problems.scalar import STORED_DTYPES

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
) -> Model:
    """Return a model that is ready to run, from an ONNX file's path, its bytes or a `ModelProto`.

    `shapes` gives sizes that the file leaves free, by the input's name: each an int, a `range`,
    or None for any. With `dtype="bfloat16"` the products are in that type, and
    inputs and outputs stay float32. `algorithm` is that of the convolutions. `schedules` has
    what `schedule=` takes, by the names of layers in the report, or is "source" for all layers.
    `outputs` names any of the graph's values, in place of its own outputs.
    """
    return Model(OnnxSource(source, outputs), shapes, dtype, algorithm, schedules=schedules)


class OnnxSource(Source):
    defaults: dict[str, onnx.ValueInfoProto]

    def __init__(self, source: Any, outputs: Sequence[str] | None = None) -> None:
        model, path = files.read(source)
        self.metadata = files.metadata_of(model)
        model = model if outputs is None else selected(model, outputs)
        reader = Reader(model, path)
        self.body, self.store = reader.body(), reader.store
        listed, weights = model.graph.input, self.body.constants
        self.inputs = [_named(each) for each in listed if each.name not in weights]
        self.outputs = list(map(_named, model.graph.output))
        halves.mark(self.body, found := {i.name for i in self.inputs if i.dtype == "float16"})
        self.outputs = [
            each._replace(dtype="float16") if each.name in found and not each.dtype else each
            for each in self.outputs
        ]
        if missing := self.body.reads - {each.name for each in self.inputs}:
            raise ValueError(f"nothing in the model computes {min(missing, key=str)!r}")
        # A part of the ModelProto would keep all of it in memory, and a copy does not.
        self.defaults = {each.name: copy.deepcopy(each) for each in listed if each.name in weights}
        cases = (body for node in self.body.every_node() for body in node.branches)
        self.branched = {node.name for body in cases for node in body.nodes}
        self._needed = _settings(self.body, {each.name: each.dtype for each in self.inputs})
        self.settings = [each.name for each in self.inputs if each.name in self._needed]

    def taking(self, names: Collection[str]) -> Self:
        other = copy.copy(self)
        other.inputs = [*self.inputs, *(_named(self.defaults[name]) for name in names)]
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
        values = {name: halves.held(value) for name, value in values.items()}
        with collecting_effects() as effects:
            outputs = _Translation(self.store.arrays()).body(self.body, values)
        outputs = [
            halves.stored(value) if each.dtype == "float16" else value
            for each, value in zip(self.outputs, outputs, strict=True)
        ]
        for each, value in zip(self.outputs, outputs, strict=True):
            if each.dtype not in ("", value.dtype):
                raise ValueError(
                    f"the output {each.name!r} is declared {each.dtype}, but is {value.dtype}"
                )
        return Graph(inputs, outputs, effects)


class _Translation:
    def __init__(self, weights: Sequence[NDArray[Any]]) -> None:
        self.weights = weights
        self.spare_bytes = MAX_FOLDED_BYTES + 2 * sum(array.nbytes for array in weights)

    def body(self, body: Body, values: MutableMapping[str, Value]) -> list[Value]:
        values.update({name: self._attribute(stored) for name, stored in body.constants.items()})
        effects = current_scope().effects
        for node in body.nodes:
            guards.current().latest, earlier = 0, len(effects)
            try:
                results = self._node(node, values)
            except (ArithmeticError, IndexError, TypeError, ValueError) as error:
                kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
                raise kind(f"{node.operator} {node.name!r}: {error}") from error
            name_nodes([*results, *effects[earlier:]], Origin(node.name, node.operator))
            values.update(zip(node.outputs, results, strict=False))
        return [values[name] for name in body.outputs]

    def _node(self, node: Node, values: MutableMapping[str, Value]) -> Sequence[Value]:
        inputs = [values[name] if name else None for name in node.inputs]
        outer = sorted({name for body in node.branches for name in body.reads})
        attributes = {
            name: self._subgraph(each, outer) if isinstance(each, Body) else self._attribute(each)
            for name, each in node.attributes.items()
        }
        results: Sequence[Value] | None
        results = node.registered(inputs, _decoded(attributes)) if node.registered else None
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
        self.spare_bytes -= sum(
            v.data.nbytes for v in results if v.data is not None and v.data.base is None
        )
        if self.spare_bytes < 0:
            raise ValueError(
                f"the model's folded constants pass the limit of {MAX_FOLDED_BYTES >> 30} GiB"
            )
        return results

    def _subgraph(self, body: Body, outer: Sequence[str]) -> Subgraph:
        def translated(given: Sequence[Value]) -> list[Value]:
            own = dict(zip(body.inputs, given[: len(given) - len(outer)], strict=True))
            return self.body(body, dict(zip(outer, given[len(own) :], strict=True)) | own)

        return translated

    def _attribute(self, value: Any) -> Any:
        return constant(self.weights[value.place]) if isinstance(value, Stored) else value


def _decoded(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def text(item: Any) -> Any:
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    return {k: list(map(text, v)) if isinstance(v, list) else v for k, v in attributes.items()}


def _named(info: onnx.ValueInfoProto) -> Named:
    if not isinstance(info.name, str):
        raise ValueError(f"the name {info.name!r} is not UTF-8, so the file is damaged")
    if info.type.WhichOneof("value") not in (None, "tensor_type"):
        raise UnsupportedError(f"{info.name!r} is not a tensor")
    tensor = info.type.tensor_type
    dtype = files.type_name(tensor.elem_type) if tensor.elem_type else ""
    if dtype and dtype not in STORED_DTYPES:
        raise UnsupportedError(
            f"{info.name!r} is {dtype}; inputs and outputs may be {', '.join(STORED_DTYPES)}"
        )
    # Some exporters write a free size as -1.
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    return Named(info.name, tuple(sizes) if tensor.HasField("shape") else None, dtype)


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
