"""Cuts a model down to what some of its values need."""

import difflib
import math
from collections.abc import Iterator, Sequence

import onnx
from onnx import helper, shape_inference

MAX_SHAPE_DATA = 1024
"""The elements of a constant that could decide a shape."""


def selected(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """Return a new model with these outputs, which has all the inputs of the old one."""
    graph, makers = model.graph, {name: n for n in model.graph.node for name in n.output if name}
    stored = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    _check(names, [*makers, *stored, *(each.name for each in graph.input)])
    wanted, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) not in wanted:
            wanted.add(name)
            waiting += _reads(makers[name]) if name in makers else ()
    part = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    part.graph.name = graph.name
    part.graph.node.extend(n for n in graph.node if wanted.intersection(n.output))
    part.graph.input.extend(i for i in graph.input if i.name in wanted or i.name not in stored)
    weights = [tensor for tensor in graph.initializer if tensor.name in wanted]
    stated = {each.name: each for each in (*graph.input, *graph.value_info, *graph.output)}
    typed = _inferred(part, weights) | stated
    part.graph.output.extend(typed.get(name, onnx.ValueInfoProto(name=name)) for name in names)
    part.graph.initializer.extend(weights)
    sparse = (each for each in graph.sparse_initializer if each.values.name in wanted)
    part.graph.sparse_initializer.extend(sparse)
    return part


def _check(names: Sequence[str], values: Sequence[str]) -> None:
    if not isinstance(names, list | tuple) or not names:
        raise TypeError(f'outputs must be a list of names, such as ["logits"], not {names!r}')
    for name in (name for name in names if name not in values):
        near = difflib.get_close_matches(str(name), values, n=1, cutoff=0)
        hint = "".join(f"; did you mean {each!r}?" for each in near)
        raise ValueError(f"the model has no value {name!r}{hint}")


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute):
        yield from (each.name for each in graph.output)
        for inner in graph.node:
            yield from _reads(inner)


def _inferred(
    model: onnx.ModelProto, weights: Sequence[onnx.TensorProto]
) -> dict[str, onnx.ValueInfoProto]:
    """Return the types that ONNX can work out. It is spared the data of large weights."""
    outline = onnx.ModelProto()
    outline.CopyFrom(model)
    graph = outline.graph
    graph.initializer.extend(t for t in weights if math.prod(t.dims) <= MAX_SHAPE_DATA)
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights)
    try:
        graph = shape_inference.infer_shapes(outline, data_prop=True).graph
    except (shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # Reading the model will say what is wrong with it.
    return {each.name: each for each in (*graph.input, *graph.value_info)}
