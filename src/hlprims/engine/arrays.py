"""Users' arrays: their kinds, and taking them in."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import foreign
from hlprims.engine.views import View
from hlprims.problems import types
from hlprims.problems.checks import axis_of, whole
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor, ceil_div
from hlprims.runtime import _native


class Blocked:
    """Activations stored as `[N][ceil(C / B)][*spatial][B]`, for a block B of 8 or 16 channels.

    `hp.reorder` makes one from any array, and `np.asarray` turns it back. The constructor wraps
    existing storage without a copy; its lanes past `channels` must be zero.
    """

    __slots__ = ("_data", "_shape")

    def __init__(self, data: Any, channels: int) -> None:
        data = _as_ndarray("data", data)
        if not 4 <= data.ndim <= 6 or data.shape[-1] not in CHANNEL_BLOCKS.values():
            raise ValueError(
                f"data must have shape (N, blocks, *spatial, 8 or 16), not {data.shape}"
            )
        channels = whole("channels", channels, 0)
        if ceil_div(channels, data.shape[-1]) != data.shape[1]:
            raise ValueError(
                f"{channels} channels do not fill {data.shape[1]} blocks of {data.shape[-1]}"
            )
        self._data: NDArray[Any] = data
        self._shape: tuple[int, ...] = (data.shape[0], channels, *data.shape[2:-1])

    @property
    def data(self) -> NDArray[Any]:
        """The storage itself."""
        return self._data

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, `(N, C, *spatial)`."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    @property
    def layout(self) -> str:
        return f"blocked{self._data.shape[-1]}"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("blocked data cannot become a plain array without a copy")
        plain = np.empty(self._shape, dtype or self.dtype)
        for channels, lanes in self._lanes():
            plain[:, channels] = lanes
        return plain

    def __repr__(self) -> str:
        return f"Blocked(shape={self._shape}, dtype={self.dtype}, layout={self.layout!r})"

    def _lanes(self) -> list[tuple[slice, NDArray[Any]]]:
        """Pair the channels that share a lane with a view of their storage."""
        block, count = self._data.shape[-1], self._shape[1]
        return [
            (slice(lane, None, block), self._data[:, : ceil_div(count - lane, block), ..., lane])
            for lane in range(min(block, count))
        ]


class Quantized:
    """Stands for `scale * (data - zero_point)`, with uint8 or int8 data in any layout.

    With `axis` there is a scale and a zero point for each item along it, which only weights may
    have. The data is not copied. `hp.quantize` makes one, and `np.asarray` gives its real values.
    """

    __slots__ = ("_axis", "_data", "_parameters")

    def __init__(self, data: Any, scale: Any, zero_point: Any = 0, axis: int | None = None) -> None:
        self._data = data if isinstance(data, Blocked) else _as_ndarray("data", data)
        self._axis = None if axis is None else axis_of(axis, self.ndim)
        dtype = types.byte_type(self.dtype)
        self._parameters = types.checked_parameters(
            scale, zero_point, dtype, self.shape, self._axis
        )

    @classmethod
    def _unchecked(cls, data: Any, scale: Any, zero_point: Any, axis: int | None) -> "Quantized":
        made = cls.__new__(cls)
        made._data, made._parameters, made._axis = data, (scale, zero_point), axis
        return made

    @property
    def data(self) -> NDArray[Any] | Blocked:
        """The bytes themselves."""
        return self._data

    @property
    def scale(self) -> Any:
        """A float, or with `axis` an array of float32."""
        return self._parameter(0)

    @property
    def zero_point(self) -> Any:
        """An int, or with `axis` an array of the data's type."""
        return self._parameter(1)

    @property
    def axis(self) -> int | None:
        return self._axis

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the bytes."""
        return self._data.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("quantised data cannot become real values without a copy")
        shape = [-1 if axis == self._axis else 1 for axis in range(self.ndim)]
        scale, zero_point = (parameter.reshape(shape) for parameter in self._parameters)
        return np.asarray((np.asarray(self._data, np.float32) - zero_point) * scale, dtype)

    def __repr__(self) -> str:
        one = f"scale={self._parameters[0]!s}, zero_point={self.zero_point}"
        scales = one if self._axis is None else f"axis={self._axis}"
        return f"Quantized(shape={self.shape}, dtype={self.dtype}, {scales})"

    def _parameter(self, which: int) -> Any:
        array = self._parameters[which]
        return array.item() if self._axis is None else np.broadcast_to(array, array.shape)

    @property
    def _has_zero_point(self) -> bool:
        return bool(np.count_nonzero(self._parameters[1]))


Array: TypeAlias = NDArray[Any] | Blocked | Quantized


class Constant:
    """An argument of `hp.plan` that is the same at every call. Make one with `hp.constant`."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array


def constant(array: Any) -> Constant:
    """Mark an argument of `hp.plan` as fixed, so that it is packed only once. It is copied now."""
    array = as_array("a constant", array)
    if isinstance(array, Quantized):
        data = constant(array.data).array
        return Constant(Quantized._unchecked(data, *array._parameters, array.axis))
    if isinstance(array, Blocked):
        return Constant(Blocked(array.data.copy(), array.shape[1]))
    return Constant(array.copy(order="K"))


def as_array(name: str, value: Any) -> Array:
    """View anything that has the array, buffer or DLPack protocol."""
    if type(value) is np.ndarray or isinstance(value, Blocked | Quantized | View):
        return value  # type: ignore[return-value]
    return value.array if isinstance(value, Constant) else _as_ndarray(name, value)


def as_writable(name: str, value: Any) -> Array:
    array = as_array(name, value)
    data = storage_of(array)
    # Whatever is not memory, such as a data set in a file, gives a new copy each time it is viewed.
    is_copy = array is not value and data.size and not same_elements(array, as_array(name, value))
    if is_copy or isinstance(value, list | tuple | Constant):
        raise TypeError(
            f"{name} must be memory to write to, and this {type(value).__name__} gives only a copy"
        )
    if not data.flags.writeable:
        raise ValueError(f"{name} is read-only")
    if _overlaps_itself(data):
        raise ValueError(f"{name} has elements that share their memory, as in a broadcast")
    return array


def _overlaps_itself(data: NDArray[Any]) -> bool:
    """Two elements first differ along some axis, and can be shifted to lie at its start."""
    if data.flags.forc:
        return False
    parts = (data[(0,) * axis] for axis in range(data.ndim))
    return any(overlap(part[:1], part[1:]) for part in parts)


def _as_ndarray(name: str, value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise TypeError(f"{name} has masked elements; give them a value with .filled()")
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = foreign.from_dlpack(value) if is_foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be viewed as an array on the CPU: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, not {type(value).__name__}")
    return array


def dtype_of(name: str, array: Array, allowed: Sequence[str]) -> str:
    """Return the array's type, if it is one of these."""
    if isinstance(array, Quantized):
        raise TypeError(
            f"{name} is Quantized, but must be {' or '.join(allowed)}; np.asarray gives its values"
        )
    found = dtype_name(array.dtype)
    if found not in allowed:
        cast = types.cast_name(allowed[0])
        raise TypeError(
            f"{name} is {found}, but must be {' or '.join(allowed)}; cast it with .astype({cast})"
        )
    return found


def typed(tensor: Tensor, array: Array, is_weights: bool = False) -> Tensor:
    """Give a tensor an array's type. Only weights are compiled for a zero point that is 0."""
    tensor = replace(tensor, dtype=dtype_name(array.dtype), quantization=None)
    if not isinstance(array, Quantized):
        return tensor
    return types.quantized(tensor, array.axis, array._has_zero_point or not is_weights)


def check_type(tensor: Tensor, array: Array) -> None:
    wanted = tensor.quantization
    if not wanted:
        if isinstance(array, Quantized) or not tensor.casts:
            dtype_of(tensor.name, array, [tensor.dtype])
    elif not isinstance(array, Quantized) or array.dtype != tensor.numpy_dtype:
        found = typed(tensor, array).type_name
        raise TypeError(f"{tensor.name} is {found}, but must be {tensor.type_name}")
    elif array.axis != wanted.axis:
        raise ValueError(f"{tensor.name} has axis={array.axis}, but must have axis={wanted.axis}")
    elif not wanted.has_zero_point and array._has_zero_point:
        raise ValueError(f"{tensor.name} has a zero point, but its kernel was made for none")


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which NumPy takes microseconds to work out


def storage_of(array: Array) -> NDArray[Any]:
    return storage_of(array.data) if isinstance(array, Blocked | Quantized) else array


def overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(storage_of(a), storage_of(b), max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def same_elements(a: Array, b: Array) -> bool:
    """Whether the two are views of exactly the same elements."""
    a, b = storage_of(a), storage_of(b)
    return (_native.address(a), a.shape) == (_native.address(b), b.shape) and all(
        s == t or n < 2 for s, t, n in zip(a.strides, b.strides, a.shape, strict=True)
    )
