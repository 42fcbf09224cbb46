"""A kernel takes a `Quantized` as three arrays: the data, the scale and the zero point."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlprims.engine.arrays import Array, Quantized, as_array, check_type
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor


def arguments(problem: Problem) -> list[Tensor]:
    """Return the inputs that a caller passes, each `Quantized` as one."""
    parts = {part.name for tensor in problem.inputs for part in tensor.parameters}
    return [tensor for tensor in problem.inputs if tensor.name not in {*parts, PREVIOUS_OUT}]


def taken_apart(tensors: Sequence[Tensor], values: Sequence[Any]) -> dict[str, Any]:
    """Return the values by name, with the parts of each `Quantized` under names of their own."""
    parts: dict[str, Any] = {}
    for tensor, value in zip(tensors, values, strict=True):
        if tensor.quantization:
            value = as_array(tensor.name, value)
            check_type(tensor, value)
            assert isinstance(value, Quantized)
            scale, zero_point = value._parameters
            parts |= {f"{tensor.name}_scale": scale, f"{tensor.name}_zero_point": zero_point}
            value = value.data
        parts[tensor.name] = value
    return parts


def assembled(tensor: Tensor, parts: Mapping[str, Any], out: Any) -> Array:
    """Return a result from its parts. A `Quantized` that it was written to comes back itself."""
    if isinstance(out, Quantized) or not tensor.quantization:
        return out if out is not None else parts[tensor.name]  # type: ignore[no-any-return]
    data = as_array("out", parts[tensor.name])
    return Quantized._unchecked(data, *_parameters(tensor, parts), tensor.quantization.axis)


def storage_for(tensor: Tensor, parts: Mapping[str, Any], out: Any) -> Any:
    """Return the memory of an `out`. A `Quantized` must already have the result's scale."""
    if not (tensor.quantization and isinstance(out, Quantized)):
        return out
    if not (tensor.quantization.fixed or tensor.quantization.names[0] in parts):
        raise TypeError(
            "out cannot be Quantized, since the scale comes from the data; pass out.data"
        )
    wanted = _parameters(tensor, parts)
    is_alike = all(a.tobytes() == b.tobytes() for a, b in zip(wanted, out._parameters, strict=True))
    if not (is_alike and out.axis == tensor.quantization.axis):
        raise ValueError(
            f"out has scale {out.scale} and zero point {out.zero_point}, but the result has "
            f"{wanted[0]} and {wanted[1]}; to write over it all the same, pass out.data"
        )
    return out.data


def _parameters(tensor: Tensor, parts: Mapping[str, Any]) -> tuple[Any, Any]:
    assert tensor.quantization
    if fixed := tensor.quantization.fixed:
        return np.array(fixed[0], np.float32), np.array(fixed[1], tensor.dtype)
    scale, zero_point = tensor.quantization.names
    return parts[scale], parts[zero_point]
