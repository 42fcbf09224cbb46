"""SmolLM2-135M with weights of 4 bits, as PyTorch exports it and ONNX Runtime quantises it."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from real_cases import Arrays, Case, Run, made
from real_cases.quantised import IN_BYTES, weights_only

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMPTY = {f"past{i}": np.zeros((1, 3, 0, 64), np.float32) for i in range(60)}


def export(path: str) -> None:
    from serving import export_decoder

    export_decoder(SMOL, path)


def decode(pieces: list[Any], run: Run) -> Arrays:
    """Both engines are fed the same text, and the answer is the last scores of each piece."""
    past, seen, scores = EMPTY, 0, []
    for ids in pieces:
        positions = np.arange(seen, seen := seen + ids.size)[None]
        tokens = {"ids": ids[None], "mask": np.ones((1, seen), np.int64), "positions": positions}
        logits, *present = run(tokens | past)
        past = dict(zip(past, present, strict=True))
        scores.append(logits[0, -1])
    return [np.array(scores)]


def smol(level: int, calls: int, tokens: int, folder: Path) -> Case:
    def write(path: str) -> None:
        source = made(folder / "smol.onnx", export)
        options = IN_BYTES | {"accuracy_level": level, "op_types_to_quantize": ("MatMul", "Gather")}
        weights_only(str(source), path, **options)

    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    text = Path(hf_hub_download(SMOL, "README.md")).read_text().partition("## Model Summary")[2]
    pieces = np.split(np.array(tokenizer.encode(text).ids[: calls * tokens]), calls)
    work = f"{calls} tokens one by one" if calls > 1 else f"a prompt of {tokens} tokens"
    title = f"SmolLM2-135M in 4 bits at level {level}: {work}"
    path = made(folder / f"smol_level{level}.onnx", write)
    return Case(title, [path], partial(decode, pieces), tolerance=0.2 if level else 1e-4)


CASES = {
    f"{name}{level}": partial(smol, level, *sizes)
    for level in (4, 0)
    for name, sizes in (("tokens", (32, 1)), ("prompt", (1, 128)))
}
