"""SmolLM2-135M with weights of 4 bits, in the two forms that such decoders come in.

ONNX Runtime GenAI's builder writes GroupQueryAttention, and products that round their rows to int8.
PyTorch's export has only standard operators, and the quantiser leaves its products in float32.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import constants, hf_hub_download
from tokenizers import Tokenizer

from real_cases import Arrays, Case, Run, made
from real_cases.quantised import IN_BYTES, weights_only

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_PAST = np.zeros((1, 3, 0, 64), np.float32)


def build(path: str) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOL, "-p", "int4"]
    command += ["-e", "cpu", "-o", str(Path(path).parent), "-c", constants.HF_HUB_CACHE]
    subprocess.run([*command, "--extra_options", "hf_token=false"], stdout=sys.stderr, check=True)


def export(path: str) -> None:
    from serving import export_decoder

    export_decoder(SMOL, path)
    options = IN_BYTES | {"accuracy_level": 0, "op_types_to_quantize": ("MatMul", "Gather")}
    weights_only(path, path, **options)


def decode(names: list[str], pieces: list[Any], run: Run) -> Arrays:
    """Both engines are fed the same text, and the answer is the last scores of each piece."""
    caches = [name for name in names if name.startswith("past")]
    others = [name for name in names if name not in caches]
    past, seen, scores = dict.fromkeys(caches, NO_PAST), 0, []
    for ids in pieces:
        positions = np.arange(seen, seen := seen + ids.size)[None]
        tokens = ids[None], np.ones((1, seen), np.int64), positions
        # GroupQueryAttention takes no positions.
        logits, *present = run(dict(zip(others, tokens, strict=False)) | past)
        past = dict(zip(caches, present, strict=True))
        scores.append(logits[0, -1])
    return [np.array(scores)]


def smol(
    file: str, write: Callable[[str], None], tool: str, tolerance: float, calls: int, folder: Path
) -> Case:
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    text = Path(hf_hub_download(SMOL, "README.md")).read_text().partition("## Model Summary")[2]
    ids = np.array(tokenizer.encode(text).ids[: calls if calls > 1 else 128])
    work = f"{calls} tokens one by one" if calls > 1 else f"a prompt of {ids.size} tokens"
    path = made(folder / file, write)
    names = [each.name for each in onnx.load(path, load_external_data=False).graph.input]
    title = f"SmolLM2-135M in 4 bits from {tool}: {work}"
    return Case(title, [path], partial(decode, names, np.split(ids, calls)), tolerance)


FORMS = {
    "genai": ("smol_genai/model.onnx", build, "GenAI's builder", 0.1),
    "torch": ("smol_torch.onnx", export, "PyTorch and the quantiser", 1e-4),
}
CASES = {
    f"{name}_{work}": partial(smol, *form, calls)
    for name, form in FORMS.items()
    for work, calls in (("tokens", 32), ("prompt", 1))
}
