"""A model's inputs and outputs. To a program, a sequence or an optional is several arrays."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from hlprims.engine import arrays
from hlprims.graph.ir import UnsupportedError, Value
from hlprims.graph.named import Named
from hlprims.graph.ops import reshape
from hlprims.graph.ops.sequences import Listed, Packed, Tensors, packed
from hlprims.onnx import files, halves
from hlprims.onnx.operators.containers import Maybe, Thing, maybe
from hlprims.problems.scalar import STORED_DTYPES


class End(NamedTuple):
    tensor: Named
    """For a sequence, any of its items."""
    is_sequence: bool = False
    is_optional: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.is_sequence or self.is_optional)

    def wrapped(self, dtype: str) -> str:
        """Return the type of its tensors within what holds them, as ONNX writes it."""
        inner = f"seq({dtype})" if self.is_sequence else dtype
        return f"optional({inner})" if self.is_optional else inner

    @property
    def named(self) -> Named:
        return self.tensor._replace(dtype=self.wrapped(self.tensor.dtype))

    @property
    def ports(self) -> list[Named]:
        """The arrays of `sequences.Packed`, and whether an optional is there."""
        name, shape, dtype = self.tensor
        if self.is_plain:
            return [self.tensor]
        table = Named(f"{name}.table", None if shape is None else (None, 1 + len(shape)), "int64")
        flag = Named(f"{name}.present", (), "bool")
        return [Named(name, (None,), dtype), table, *[flag] * self.is_optional]

    def read(self, values: Iterator[Value]) -> Thing:
        """Return an input from the values of its ports."""
        data = next(values)
        if self.is_plain:
            return data
        if (table := next(values)).ndim != 2 or table.shape[1] == 0:
            raise ValueError(f"the table of {self.tensor.name!r} has shape {table.shape}")
        held: Tensors = Listed(data.dtype, [])
        if table.shape[0] != 0:
            held = Packed((None,) * int(table.shape[1] - 1), data, table)
        return Maybe(next(values), held, not self.is_sequence) if self.is_optional else held

    def written(self, thing: Thing) -> list[Value]:
        """Return the values of an output's ports."""
        name, shape, dtype = self.tensor
        whole = maybe(thing)
        if whole.is_tensor == self.is_sequence or isinstance(thing, Maybe) > self.is_optional:
            raise ValueError(
                f"the output {name!r} is not the {self.wrapped('tensor')} that it says"
            )
        if isinstance(thing, Value) and self.is_plain:
            values = [thing]
        else:
            held = whole.held if whole.held.dtype else Listed(dtype or "float32", [])
            parts = packed(held, len(shape or ()))
            values = [parts.data, parts.table, *[reshape(whole.is_there, [])] * self.is_optional]
        values[0] = halves.stored(values[0]) if dtype == "float16" else values[0]
        if dtype not in ("", values[0].dtype):
            raise ValueError(f"the output {name!r} is declared {dtype}, but is {values[0].dtype}")
        return values

    def arrays(self, given: Any) -> list[Any]:
        """Return those of the ports, for a list of arrays, for one, or for None."""
        name, shape, dtype = self.tensor
        if given is None and self.is_optional:
            items = []
        elif self.is_sequence and not isinstance(given, list | tuple):
            raise TypeError(f"{name!r} must be a list of arrays, not {type(given).__name__}")
        else:
            items = [arrays.as_array(name, a) for a in (given if self.is_sequence else [given])]
        for item in items:
            arrays.dtype_of(name, item, [dtype])
        ranks = {len(item.shape) for item in items} | {*([] if shape is None else [len(shape)])}
        if len(ranks) > 1:
            raise ValueError(f"the arrays of {name!r} must have one rank, not {sorted(ranks)}")
        table = np.empty((len(items), 1 + max(ranks, default=0)), np.int64)
        table[:] = [[np.size(item), *item.shape] for item in items] or 0
        table[:, 0] = table[:, 0].cumsum()
        data = np.concatenate([np.empty(0, dtype), *map(np.ravel, items)])
        return [data, table, np.array(given is not None)]

    def result(self, results: Iterator[NDArray[Any]]) -> Any:
        """The reverse of `arrays`."""
        data = next(results)
        if self.is_plain:
            return data
        rows = next(results).tolist()
        pieces = np.split(data, [end for end, *_ in rows])
        items = [piece.reshape(shape) for piece, (_, *shape) in zip(pieces, rows, strict=False)]
        if self.is_optional and not next(results):
            return None
        return items if self.is_sequence else items[0]


def end_of(info: onnx.ValueInfoProto) -> End:
    if not isinstance(info.name, str):
        raise ValueError(f"the name {info.name!r} is not UTF-8, so the file is damaged")
    kind = info.type
    kind = kind.optional_type.elem_type if (is_optional := kind.HasField("optional_type")) else kind
    kind = kind.sequence_type.elem_type if (is_sequence := kind.HasField("sequence_type")) else kind
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        raise UnsupportedError(f"{info.name!r} is not a tensor, nor a sequence of them")
    tensor = kind.tensor_type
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
    # Files often give a sequence's items an empty shape, where they mean none.
    shape = tuple(sizes) if tensor.shape.dim or tensor.HasField("shape") > is_sequence else None
    return End(Named(info.name, shape, dtype), is_sequence, is_optional)


def ports_of(ends: Sequence[End]) -> list[Named]:
    return [port for end in ends for port in end.ports]


def arrays_for(ends: Sequence[End], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An optional that is left out is empty."""
    found = dict(inputs)
    for end in (end for end in ends if not end.is_plain):
        if end.is_optional or end.tensor.name in inputs:
            given = end.arrays(inputs.get(end.tensor.name))
            found |= zip((port.name for port in end.ports), given, strict=False)
    return found
