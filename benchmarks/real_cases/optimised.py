"""MiniLM after each of ONNX Runtime's tools for floats."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from real_cases import Case, made, one_call


def by_a_session(source: str, path: str) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path
    onnxruntime.InferenceSession(source, options)


def for_transformers(source: str, path: str, float16: bool = False) -> None:
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(source, "bert", num_heads=12, hidden_size=384)
    if float16:
        model.convert_float_to_float16()
    model.save_model_to_file(path)


def minilm(
    name: str, title: str, tool: Callable[..., None], tolerance: float, folder: Path
) -> Case:
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    path = made(folder / f"minilm_{name}.onnx", partial(tool, source))
    # The transformers optimiser makes the inputs int32.
    dtype = np.int64 if tool is by_a_session else np.int32
    ids, ones = (
        np.random.default_rng(0).integers(1000, 9000, (1, 128), dtype),
        np.ones((1, 128), dtype),
    )
    inputs = {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}
    return one_call(f"MiniLM after {title}, 128 tokens", path, inputs, tolerance=tolerance)


TOOLS = {
    "session": ("a session's optimiser", by_a_session, 1e-4),
    "transformers": ("the transformers optimiser", for_transformers, 1e-4),
}
CASES = {name: partial(minilm, name, *tool) for name, tool in TOOLS.items()}
