"""MiniLM after each of ONNX Runtime's tools for floats."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from real_cases import Case, made, one_call


def by_a_session(source: str, path: str, level: str) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = path, 3
    onnxruntime.InferenceSession(source, options)


def for_transformers(source: str, path: str, float16: bool = False, apart: bool = False) -> None:
    """With `apart`, the projections stay outside the attention, which is MultiHeadAttention."""
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = apart
    model = optimizer.optimize_model(source, "bert", 12, 384, options)
    if float16:
        model.convert_float_to_float16()
    model.save_model_to_file(path)


def minilm(name: str, title: str, tool: Callable[[str, str], None], folder: Path) -> Case:
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    path = made(folder / f"minilm_{name}.onnx", partial(tool, source))
    # The transformers optimiser may make the inputs int32.
    is_short = "int32" in onnxruntime.InferenceSession(path).get_inputs()[0].type
    ids = np.random.default_rng(0).integers(1000, 9000, (1, 128), "int32" if is_short else "int64")
    inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
    # ONNX Runtime rounds to float16 between some of its nodes, and we do so only at a cast.
    tolerance = 5e-3 if name == "float16" else 1e-4
    return one_call(f"MiniLM after {title}, 128 tokens", path, inputs, tolerance=tolerance)


LEVELS = {level.lower(): f"ORT_ENABLE_{level}" for level in ("BASIC", "EXTENDED", "ALL")}
TOOLS = {name: (level, partial(by_a_session, level=level)) for name, level in LEVELS.items()} | {
    "transformers": ("the transformers optimiser", for_transformers),
    "apart": ("that with MultiHeadAttention", partial(for_transformers, apart=True)),
    "float16": ("its conversion to float16", partial(for_transformers, float16=True)),
}
CASES = {name: partial(minilm, name, *tool) for name, tool in TOOLS.items()}
