"""The weights that `add_initializer` has put in ONNX Runtime's options for a session.

The options cannot be read back. So ONNX Runtime gets them with a model that has no nodes, whose
outputs are empty initialisers of the same names, and what comes out otherwise was in the options.
"""

from collections.abc import Collection
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from hlprims.graph.ir import UnsupportedError
from hlprims.runtime import locks

_UNSET = (0, 0, 0, 0, 0, 0, 0)
"""A shape that no weights have."""
_borrowing = locks.new()


def read(options: Any, names: Collection[str]) -> dict[str, NDArray[Any]]:
    weights = [helper.make_tensor(name, onnx.TensorProto.FLOAT, _UNSET, []) for name in names]
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    graph = helper.make_graph([], "weights", [], ends, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    with _borrowing:
        # These two would have it write files.
        before = options.optimized_model_filepath, options.enable_profiling
        options.optimized_model_filepath, options.enable_profiling = "", False
        try:
            session = InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            arrays = session.run(None, {})
        except Exception as error:  # Its errors have no base of their own.
            raise UnsupportedError(f"the weights in sess_options cannot be read: {error}") from None
        finally:
            options.optimized_model_filepath, options.enable_profiling = before
    return {name: array for name, array in zip(names, arrays, strict=True) if array.shape != _UNSET}
