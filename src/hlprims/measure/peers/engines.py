"""Engines that run a whole ONNX file, each at its highest level of optimisation, for latency."""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from hlprims.measure.peers import import_peer

Run = Callable[[], Sequence[NDArray[Any]]]
Inputs = Mapping[str, NDArray[Any]]


def onnx_runtime(path: str, inputs: Inputs, threads: int, dtype: str) -> Run:
    """It has no bfloat16 kernels on x86, and so runs such a model in float32."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def openvino(path: str, inputs: Inputs, threads: int, dtype: str) -> Run:
    """Where the CPU has no bfloat16, it runs such a model in float32."""
    core = import_peer("openvino").Core()
    is_narrow = dtype == "bfloat16" and "BF16" in core.get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    )
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if is_narrow else "f32",
    }
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(dict(inputs), share_inputs=True, share_outputs=True).to_tuple()


def installed() -> dict[str, Callable[[str, Inputs, int, str], Run]]:
    engines = {"OpenVINO": ("openvino", openvino), "ONNX Runtime": ("onnxruntime", onnx_runtime)}
    return {
        name: start
        for name, (package, start) in engines.items()
        if importlib.util.find_spec(package)
    }
