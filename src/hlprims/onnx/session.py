"""ONNX Runtime's interface to a model, for code that was written against it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx

from hlprims.graph.samples import calibrated
from hlprims.onnx.ends import End
from hlprims.onnx.files import Metadata
from hlprims.onnx.source import OnnxSource, model_of
from hlprims.problems.checks import one_of, whole
from hlprims.runtime._native import MAX_THREADS, set_own_threads

PROVIDER = "CPUExecutionProvider"


class NodeArg(NamedTuple):
    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[int | str | None]


class IOBinding:
    """Inputs, and the names of outputs, that stay from one run to the next."""

    def __init__(self) -> None:
        self.feed: dict[str, Any] = {}
        self.names: dict[str, None] = {}
        self.results: list[Any] = []
        self.clear_binding_inputs, self.clear_binding_outputs = self.feed.clear, self.names.clear

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.feed[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.feed[name] = ortvalue

    def bind_output(self, name: str, device_type: str = "cpu", device_id: int = 0) -> None:
        self.names[name] = None

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() for result in self.results]

    def get_outputs(self) -> list[Any]:
        return _ort_values(self.results)

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. Its `model` is what `compile` would give.

    Of the options only `add_initializer` and `intra_op_num_threads` count, the latter for this
    session's calls alone. All providers mean the CPU. `dtype` and `calibration` are `compile`'s.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        dtype: str = "float32",
        calibration: Iterable[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # Private as it is, packages read it to find the files beside the model.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._options = sess_options or SimpleNamespace(intra_op_num_threads=0)
        if not hasattr(self._options, "intra_op_num_threads"):
            raise TypeError(f"sess_options must be SessionOptions or None, not {sess_options!r}")
        threads = whole("intra_op_num_threads", self._options.intra_op_num_threads, 0)
        self._threads, self._source = min(threads, MAX_THREADS), OnnxSource(path_or_bytes)
        weights = self._source.body.constants
        if weights and hasattr(sess_options, "add_initializer"):
            from hlprims.onnx import added_weights  # This imports ONNX Runtime.

            self._source.replace_weights(added_weights.read(sess_options, weights))
        self._places = {end.tensor.name: place for place, end in enumerate(self._source.given)}
        self._scalars = {e.tensor.name for e in self._source.taken if e.tensor.shape == ()}
        kind, before = model_of(self._source), set_own_threads(self._threads)
        try:
            precision = calibrated(kind, self._source, None, dtype, calibration)
            self.model = kind(self._source, None, precision, "auto")
        finally:
            set_own_threads(before)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Return the outputs of these names, or all of them for None."""
        for name, value in input_feed.items():
            if type(value) is not np.ndarray or (name in self._scalars and value.ndim):
                input_feed = self._as_arrays(input_feed)
                break
        before = set_own_threads(self._threads)
        try:
            results = self.model.run(input_feed)
        finally:
            set_own_threads(before)
        if not output_names:
            return results
        try:
            return [results[self._places[name]] for name in output_names]
        except KeyError as error:
            one_of("the name of an output", error.args[0], self._places)
            raise

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return _ort_values(self.run(output_names, input_dict_ort_values))

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.results = self.run([*iobinding.names], iobinding.feed)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._source.taken))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._source.given))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_described, self._every_input()[len(self._source.taken) :]))

    def get_modelmeta(self) -> Metadata:
        return self._source.metadata

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """There is only the CPU."""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def _every_input(self) -> Sequence[End]:
        return self._source.taking(self._source.defaults).taken

    def _as_arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A list takes its input's type, an OrtValue gives up its array, and [n] is a scalar."""
        wanted = self._every_input() if self._source.defaults else self._source.taken
        dtypes, arrays = {end.tensor.name: end.tensor.dtype for end in wanted}, dict(feed)
        sequences = [end.tensor.name for end in wanted if end.is_sequence]
        for name, value in feed.items():
            if isinstance(value, list | tuple | int | float) and name not in sequences:
                arrays[name] = np.asarray(value, dtypes.get(name))
            elif type(value).__name__ == "OrtValue":
                arrays[name] = value.numpy()
            if name in self._scalars and name not in sequences and np.shape(arrays[name]) == (1,):
                arrays[name] = np.reshape(arrays[name], ())
        return arrays


def _ort_values(arrays: Sequence[Any]) -> list[Any]:
    """Each owns a copy, because the array from `numpy()` would not keep borrowed memory alive."""
    from onnxruntime import OrtValue

    values = [OrtValue.ortvalue_from_shape_and_type(each.shape, each.dtype) for each in arrays]
    for value, array in zip(values, arrays, strict=True):
        value.update_inplace(array)
    return values


def _described(end: End) -> NodeArg:
    named = end.tensor
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(named.dtype)) if named.dtype else 0
    element = onnx.TensorProto.DataType.Name(code).lower()
    shape = () if end.is_sequence else named.shape or ()
    return NodeArg(named.name, end.wrapped(f"tensor({element})"), list(shape))
