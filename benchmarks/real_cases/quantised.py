"""MiniLM after each of ONNX Runtime's quantisers.

Two engines that round differently once go on to round differently everywhere. So their answers lie
nearly as far apart as either does from the float model's. After `quantize_static`, ONNX Runtime
itself is off by 0.37 between its optimiser on and off.
"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from tokenizers import Tokenizer

from real_cases import Case, made, one_call
from real_cases.optimised import for_transformers

MINILM = "Xenova/all-MiniLM-L6-v2"


def words(start: int) -> dict[str, Any]:
    """Return 128 tokens of the model's own card, since a calibration needs real text."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    text = Path(hf_hub_download(MINILM, "README.md")).read_text()[start:]
    ids = np.array([tokenizer.encode(text).ids])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self) -> None:
        self.left = map(words, range(100, 900, 100))

    def get_next(self) -> dict[str, Any] | None:
        return next(self.left, None)


def static(form: Any, source: str, path: str) -> None:
    """Only the products are quantised, because the mask's huge term would swamp the scores."""
    options = {"activation_type": QuantType.QUInt8, "op_types_to_quantize": ["MatMul"]}
    quantization.quantize_static(source, path, Samples(), form, **options)


def fused_and_dynamic(source: str, path: str) -> None:
    for_transformers(source, path)
    quantization.quantize_dynamic(path, path, extra_options={"DefaultTensorType": 1})


def weights_only(source: str, path: str, **options: Any) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    quantiser = MatMulNBitsQuantizer(source, **options)
    quantiser.process()
    quantiser.model.save_model_to_file(path)


def minilm(
    name: str, title: str, tool: Callable[..., None], tolerance: float, folder: Path
) -> Case:
    source = hf_hub_download(MINILM, "onnx/model.onnx")
    path = made(folder / f"minilm_{name}.onnx", partial(tool, source))
    inputs = words(0)
    return one_call(f"MiniLM after {title}, 128 tokens", path, inputs, tolerance=tolerance)


IN_BYTES: dict[str, Any] = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
TOOLS: dict[str, tuple[str, Callable[..., None], float]] = {
    "dynamic": ("quantize_dynamic", quantization.quantize_dynamic, 0.3),
    "fused": ("the transformers optimiser and quantize_dynamic", fused_and_dynamic, 0.3),
    "qdq": ("quantize_static as QDQ", partial(static, QuantFormat.QDQ), 0.5),
    "qoperator": ("quantize_static as QOperator", partial(static, QuantFormat.QOperator), 0.5),
    "int4": ("the 4-bit quantiser", weights_only, 1e-4),
    "int4_int8": ("the 4-bit quantiser at level 4", partial(weights_only, **IN_BYTES), 0.05),
}
CASES = {name: partial(minilm, name, *tool) for name, tool in TOOLS.items()}
