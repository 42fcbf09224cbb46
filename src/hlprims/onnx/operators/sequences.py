"""The operators on sequences and optionals."""

from collections.abc import Sequence

import onnx

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import sequences
from hlprims.graph.ops.sequences import Listed, Tensors
from hlprims.onnx import files
from hlprims.onnx.operators.containers import Maybe, Thing, maybe, tensor
from hlprims.onnx.operators.control import Subgraph, looped
from hlprims.onnx.operators.table import operator
from hlprims.problems import guards


@operator("SequenceEmpty")
def _empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Tensors:
    return Listed("float32" if dtype == onnx.TensorProto.FLOAT16 else files.type_name(dtype), [])


@operator("SequenceConstruct")
def _construct(*items: Value) -> Tensors:
    return sequences.listed(items)


@operator("SequenceLength")
def _length(sequence: Tensors) -> Value:
    return ops.literal(sequence.length)


@operator("SequenceAt")
def _at(sequence: Tensors, position: Value) -> Value:
    return sequences.item_at(sequence, position)


@operator("SequenceInsert")
def _insert(sequence: Tensors, item: Value, position: Value | None = None) -> Tensors:
    return sequences.inserted(sequence, item, position)


@operator("SequenceErase")
def _erase(sequence: Tensors, position: Value | None = None) -> Tensors:
    return sequences.erased(sequence, position or constant(-1))


@operator("SplitToSequence")
def _split(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    return sequences.cut_up(x, axis, split, bool(keepdims))


@operator("ConcatFromSequence")
def _concat(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    return sequences.joined(sequence, axis, bool(new_axis))


@operator("SequenceMap")
def _map(
    first: Tensors, *others: Thing, body: Subgraph, around: Sequence[Thing], outputs: Sequence[str]
) -> Sequence[Thing]:
    given = [first, *others]
    lengths = [each.length for each in given if isinstance(each, Tensors)]
    if not guards.agree(lengths, [first.length] * len(lengths)):
        raise ValueError(f"its sequences have the lengths {lengths}")

    def mapped(number: int, values: Sequence[Thing]) -> list[Value]:
        items = (
            sequences.item_at(each, ops.literal(number)) if isinstance(each, Tensors) else each
            for each in values[: len(given)]
        )
        return list(map(tensor, body([*items, *values[len(given) :]])))

    if isinstance(first, Listed) and first.items:
        rows = [mapped(number, [*given, *around]) for number in range(first.length)]
        return list(map(sequences.listed, zip(*rows, strict=True)))
    empties = [Listed("", [])] * len(outputs)
    if first.length == 0:
        return empties

    def iteration(number: int, values: Sequence[Thing]) -> list[Thing]:
        items = mapped(number, values[len(empties) :])
        return list(map(sequences.inserted, values, items))  # type: ignore[arg-type]

    return looped(iteration, empties, [*given, *around], first.length)


@operator("Optional")
def _optional(x: Thing | None = None, *, type: onnx.TypeProto | None = None) -> Maybe:
    if x:
        return maybe(x)
    if type is None:
        raise ValueError("it has neither an input nor a type")
    is_tensor = type.HasField("tensor_type")
    element = type if is_tensor else type.sequence_type.elem_type
    return Maybe(constant(False), _empty(dtype=element.tensor_type.elem_type), is_tensor)


@operator("OptionalHasElement")
def _has_element(x: Thing | None = None) -> Value:
    return maybe(x).is_there if x else constant(False)


@operator("OptionalGetElement")
def _get_element(x: Thing) -> Thing:
    def refuse(_: Sequence[Value]) -> list[Value]:
        raise ValueError("the optional is empty")

    ops.branch((whole := maybe(x)).is_there, lambda _: [], refuse, [])
    return sequences.item_at(whole.held, constant(0)) if whole.is_tensor else whole.held
