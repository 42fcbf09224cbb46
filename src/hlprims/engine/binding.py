"""Describes to the C runtime how one call's arrays reach its kernels."""

from array import array as pack
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from hlprims.engine.arrays import Array, Blocked, storage_of
from hlprims.engine.memory import geometry
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor
from hlprims.runtime import _native

_Argument = tuple[int, int, int, int, bytes]
NO_SLOT = -1
"""With this, an operand's offset is its address."""
_INPUT, _IN_PLACE_INPUT, _OUTPUT = range(3)
_HALIDE_TYPE_CODES = {"i": 0, "f": 2}  # all else is unsigned, bfloat16 included

DECLINES_ALL = _native.Call((), (), (), ())


class Signature(Protocol):
    """The arrays that a kernel takes, and the kernels that pack some of them, as in a `Job`."""

    @property
    def inputs(self) -> tuple[Tensor, ...]: ...
    @property
    def outputs(self) -> tuple[Tensor, ...]: ...
    @property
    def packings(self) -> Mapping[str, "Signature"]: ...


def bind(
    job: Signature,
    kernels: Mapping[str, _native.Kernel],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    constants: Mapping[str, Array],
) -> _native.Call:
    """Return a call that takes `inputs` and then `outputs`, as the user's arrays hold them.

    `kernels` holds the job's own under "", and those of its packings by name. `constants` are
    already packed; any other input that needs it is packed into scratch memory at each call.
    """
    to_pack = [name for name in job.packings if name not in constants]
    slots = {tensor.name: slot for slot, tensor in enumerate(inputs)}
    out_slots = range(len(inputs), len(inputs) + len(outputs))
    slots[PREVIOUS_OUT] = out_slots[0]

    def located(name: str, tensor: Tensor) -> _Argument:
        if name in constants:
            return operand(NO_SLOT, tensor, _native.address(storage_of(constants[name])))
        return operand(slots[name], tensor)

    steps: list[tuple[_native.Kernel, tuple[_Argument, ...]]] = []
    scratch_bytes = []
    for slot, name in enumerate(to_pack, out_slots.stop):
        (source,), (packed,) = job.packings[name].inputs, job.packings[name].outputs
        steps.append((kernels[name], (operand(slots[name], source), operand(slot, packed))))
        scratch_bytes.append(packed.nbytes)
        slots[name] = slot
    arguments = [located(tensor.name, tensor) for tensor in job.inputs]
    arguments += map(operand, out_slots, job.outputs)
    steps.append((kernels[""], tuple(arguments)))

    expected = [*map(expectation, inputs), *(expectation(tensor, True) for tensor in outputs)]
    held = tuple(map(storage_of, constants.values()))
    return _native.Call(tuple(expected), held, tuple(scratch_bytes), tuple(steps))


def expectation(
    tensor: Tensor, is_output: bool = False
) -> tuple[type, Any, tuple[int, ...] | None, int, bytes, bytes]:
    role = _OUTPUT if is_output else _IN_PLACE_INPUT if tensor.in_place else _INPUT
    shape, strides = (pack("l", numbers).tobytes() for numbers in geometry(tensor))
    if tensor.layout in CHANNEL_BLOCKS:
        return Blocked, tensor.numpy_dtype, tensor.shape, role, shape, strides
    return np.ndarray, tensor.numpy_dtype, None, role, shape, strides


def operand(slot: int, tensor: Tensor, offset: int = 0) -> _Argument:
    dimensions = pack("i")
    for extent, stride in zip(tensor.extents[::-1], tensor.strides[::-1], strict=True):
        dimensions.extend((0, extent, stride, 0))
    dtype = tensor.numpy_dtype
    return slot, offset, *type_code(dtype), dimensions.tobytes()


def type_code(dtype: np.dtype[Any]) -> tuple[int, int]:
    return _HALIDE_TYPE_CODES.get(dtype.kind, 1), 8 * dtype.itemsize
