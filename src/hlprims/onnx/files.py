"""Reads an ONNX file, and keeps its weights out of memory until they are wanted."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from hlprims.graph.ir import UnsupportedError
from hlprims.graph.ops import check_folded
from hlprims.problems.tensor import round_up

DOMAINS = ("", "ai.onnx")


def read(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """Return the model, and its path if it came from one."""
    if isinstance(source, onnx.ModelProto):
        model, path, name = source, None, "the ModelProto"
    elif isinstance(source, bytes | bytearray | memoryview):
        model, path, name = _parsed(bytes(source), "the data"), None, "the data"
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        model, name = _parsed(path.read_bytes(), str(path)), str(path)
    else:
        raise TypeError(
            f"source must be a path, bytes or a ModelProto, not {type(source).__name__}"
        )
    if not model.graph.output or not model.opset_import:
        lacking = "opset" if model.graph.output else "graph with outputs"
        raise ValueError(f"{name} has no {lacking}: it is truncated, or it is not an ONNX model")
    return model, path


def _parsed(data: bytes, name: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is a Git LFS pointer, and not the model: run `git lfs pull`")
    if data[4:8] == b"ORTM":
        raise UnsupportedError(
            f"{name} is in ONNX Runtime's own format: give the .onnx file that it was made from"
        )
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ValueError(f"{name} is truncated, or it is not an ONNX model") from None


class Metadata(NamedTuple):
    """Under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> Metadata:
    graph, custom = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
    # That is what ONNX Runtime gives for a model with no version.
    version = model.model_version if model.HasField("model_version") else 2**63 - 1
    return Metadata(*texts, version, custom)


def opset_of(owner: onnx.ModelProto | onnx.FunctionProto, default: int = 0) -> int:
    newest = onnx.defs.onnx_opset_version()
    opset = next((o.version for o in owner.opset_import if o.domain in DOMAINS), default or newest)
    if not 1 <= opset <= newest:
        raise UnsupportedError(f"the model has opset {opset}, and this onnx knows 1 to {newest}")
    return int(opset)


def type_name(code: int) -> str:
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is not one of ONNX's element types")
    return str(helper.tensor_dtype_to_np_dtype(code).name)


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, model: Path | None) -> NDArray[Any]:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor, model)
    dtype = type_name(tensor.data_type)
    if dtype == "object":
        raise UnsupportedError(f"the tensor {tensor.name!r} holds strings")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raw = _external(tensor, model, math.prod(tensor.dims) * np.dtype(dtype).itemsize)
        tensor = onnx.TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=raw
        )
    try:
        if min(tensor.dims, default=0) >= 0:
            return numpy_helper.to_array(tensor)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"the data of {tensor.name!r} does not fit its shape {tuple(tensor.dims)}")


def _dense(tensor: onnx.SparseTensorProto, model: Path | None) -> NDArray[Any]:
    """The indices are places in C order, or rows of coordinates."""
    values, indices = (array_of(each, model) for each in (tensor.values, tensor.indices))
    check_folded(shape := tuple(tensor.dims))
    try:
        dense = np.zeros(shape, values.dtype)
        view = dense if indices.ndim == 2 else dense.reshape(-1)
        view.flat[np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), view.shape)] = values
        if values.shape == indices.shape[:1]:
            return dense
    except (TypeError, ValueError):
        pass
    raise ValueError(f"the indices of {tensor.values.name!r} do not fit its values and its shape")


def _external(tensor: onnx.TensorProto, model: Path | None, most_bytes: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the weights of {tensor.name!r} are in {location!r}"
    if model is None:
        raise ValueError(f"{what}: give the model's path, so that its folder is known")
    # In Hugging Face's cache, the model and its data are both links into one folder of blobs.
    folders = model.parent.resolve(), model.resolve().parent
    places: list[Path] = [folder / location for folder in folders]
    path = next(filter(os.path.lexists, places), places[0])
    if not any(map(path.resolve().is_relative_to, folders)):
        raise ValueError(f"{what}, which is outside the model's folder; copy it beside the model")
    if not path.is_file():
        raise FileNotFoundError(f"{what}, but there is no file {path}")
    numbers = entries.get("offset") or "0", entries.get("length") or "0"
    if not all(isinstance(number, str) and number.isdecimal() for number in numbers):
        raise ValueError(f"{what}, at an offset and a length that are not numbers: {numbers}")
    offset, length, size = *map(int, numbers), path.stat().st_size
    if offset + length > size:
        raise ValueError(f"{what}, which is truncated: it has {size} bytes of {offset + length}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length or max(min(most_bytes, size), 0))


class Store:
    """Weights in a file with no name. A model needs them only to make another plan."""

    def __init__(self, arrays: Iterable[NDArray[Any]] = ()) -> None:
        self._file = tempfile.TemporaryFile(prefix="hlprims-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(1)  # An empty file cannot be mapped.
        self._entries: list[tuple[tuple[int, ...], np.dtype[Any], int]] = []
        for array in arrays:
            self.add(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.arrays(),)

    def add(self, array: NDArray[Any]) -> int:
        """Return the array's place in `arrays`."""
        offset = self._file.seek(round_up(self._file.tell(), 64)) if array.size else 0
        self._file.write(array.reshape(-1).view(np.uint8).data)
        self._file.flush()  # Not in `arrays`, where a fork could find the file's lock held.
        self._entries.append((array.shape, array.dtype, offset))
        return len(self._entries) - 1

    def arrays(self) -> list[NDArray[Any]]:
        memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in self._entries]
