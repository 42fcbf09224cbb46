"""Engines that run a whole ONNX file, each at its highest level of optimisation, for latency."""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from hlprims.measure.peers import import_peer
from hlprims.runtime import cpu

Run = Callable[..., Sequence[NDArray[Any]]]
"""It takes other inputs of the same shapes, or none."""
Inputs = Mapping[str, NDArray[Any]]


def onnx_runtime(path: str, inputs: Inputs, threads: int, dtype: str) -> Run:
    """It has no bfloat16 kernels on x86, and so runs such a model in float32."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda given=inputs: session.run(None, given)


def openvino(path: str, inputs: Inputs, threads: int, dtype: str) -> Run:
    """Where the CPU has no bfloat16, it runs such a model in float32."""
    core = import_peer("openvino").Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == "bfloat16" and has_bfloat16() else "f32",
    }
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    return lambda given=inputs: request.infer(dict(given), **shared).to_tuple()


def has_bfloat16() -> bool:
    return "avx512_bf16" in cpu.usable_isas()


def contenders(is_narrow: bool) -> list[tuple[str, str]]:
    """Return each engine with float32, and to compare with a narrow type also with bfloat16."""
    found = [(name, "float32") for name in installed()]
    has_more = is_narrow and "OpenVINO" in installed() and has_bfloat16()
    return [("OpenVINO", "bfloat16")] * has_more + found


def installed() -> dict[str, Callable[[str, Inputs, int, str], Run]]:
    engines = {"OpenVINO": ("openvino", openvino), "ONNX Runtime": ("onnxruntime", onnx_runtime)}
    return {
        name: start
        for name, (package, start) in engines.items()
        if importlib.util.find_spec(package)
    }
