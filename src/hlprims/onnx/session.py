"""ONNX Runtime's interface to a model, for code that was written against it."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx

from hlprims.graph.model import Model
from hlprims.graph.named import Named
from hlprims.onnx.files import Metadata
from hlprims.onnx.source import OnnxSource
from hlprims.problems.checks import one_of, whole
from hlprims.runtime._native import MAX_THREADS, set_own_threads

PROVIDER = "CPUExecutionProvider"


class NodeArg(NamedTuple):
    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[int | str | None]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. Its `model` is what `compile` would give.

    Of the options only `intra_op_num_threads` counts, and only for this session's calls. All
    providers mean the CPU.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        self._options = sess_options or SimpleNamespace(intra_op_num_threads=0)
        threads = whole("intra_op_num_threads", self._options.intra_op_num_threads, 0)
        self._threads, self._source = min(threads, MAX_THREADS), OnnxSource(path_or_bytes)
        self._places = {each.name: place for place, each in enumerate(self._source.outputs)}
        before = set_own_threads(self._threads)
        try:
            self.model = Model(self._source, None, "float32", "auto")
        finally:
            set_own_threads(before)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Return the outputs of these names, or all of them for None."""
        for value in input_feed.values():
            if type(value) is not np.ndarray:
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

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._source.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._source.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_described, self._every_input()[len(self._source.inputs) :]))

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

    def _every_input(self) -> Sequence[Named]:
        return self._source.taking(self._source.defaults).inputs

    def _as_arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A list takes its input's type, and an OrtValue gives up its array."""
        wanted = self._every_input() if self._source.defaults else self._source.inputs
        dtypes, arrays = {each.name: each.dtype for each in wanted}, dict(feed)
        for name, value in feed.items():
            if isinstance(value, list | tuple | int | float):
                arrays[name] = np.asarray(value, dtypes.get(name))
            elif type(value).__name__ == "OrtValue":
                arrays[name] = value.numpy()
        return arrays


def _described(named: Named) -> NodeArg:
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(named.dtype)) if named.dtype else 0
    element = onnx.TensorProto.DataType.Name(code).lower()
    return NodeArg(named.name, f"tensor({element})", list(named.shape or ()))
