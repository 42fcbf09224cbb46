"""openai/whisper-tiny as Optimum exports it: the encoder, and the decoder token by token.

The published files also give the weights of each attention. The lean ones are without those.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from real_cases import Arrays, Case, Run, made, one_call

file = partial(hf_hub_download, "Xenova/whisper-tiny", subfolder="onnx")
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
PROMPT = [50258, 50259, 50359, 50363]
TOKENS = np.random.default_rng(0).integers(200, 9000, 24)
"""Both engines are fed the same ones, so that a near tie cannot send them different ways."""
CACHES = [
    f"past_key_values.{layer}.{side}.{part}"
    for layer in range(4)
    for side in ("decoder", "encoder")
    for part in ("key", "value")
]


def normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def write_lean(name: str, branch: str, path: str) -> None:
    """The merged file is one If, whose branches are the decoders without a cache and with it."""
    model = onnx.load(file(name))
    graph = inner = model.graph
    if branch:
        inner = next(each.g for each in graph.node.pop().attribute if each.name == branch)
        graph.node.extend(inner.node)
        graph.input.pop()
    outputs = [each for each in inner.output if "attentions" not in each.name]
    graph.ClearField("output")
    graph.output.extend(outputs)
    onnx.save(model, path)


def lean(folder: Path, name: str, branch: str = "") -> Path:
    return made(folder / f"whisper_{branch}{name}", partial(write_lean, name, branch))


def encoder(is_lean: bool, folder: Path) -> Case:
    path = lean(folder, ENCODER) if is_lean else file(ENCODER)
    inputs = {"input_features": normal(1, 80, 3000) / 2}
    return one_call(f"Whisper tiny's {'lean ' * is_lean}encoder, 30 s", path, inputs)


def decoded(first: Run, later: Run, states: Any, flags: Mapping[bool, Any]) -> Arrays:
    """Return the logits of each step. Only the first works out the encoder's keys and values."""
    caches = dict.fromkeys(CACHES, np.zeros((1, 6, 0, 64), np.float32))
    fixed, found = {"encoder_hidden_states": states}, []
    for step, ids in enumerate([PROMPT, *TOKENS[:, None]]):
        feed = {"input_ids": np.int64([ids]), **fixed, **caches, **flags[step > 0]}
        logits, *presents = (later if step else first)(feed)
        pairs = zip(CACHES, presents, strict=False)  # The weights of attention follow.
        caches |= {name: each for name, each in pairs if not step or "decoder" in name}
        found.append(logits)
    return found


def merged(_: Path) -> Case:
    flags = {flag: {"use_cache_branch": np.array([flag])} for flag in (False, True)}
    states = normal(1, 1500, 384)
    return Case(
        f"Whisper tiny's merged decoder, a prompt and {len(TOKENS)} tokens",
        [file(DECODER)],
        lambda run: decoded(run, run, states, flags),
    )


def split(folder: Path) -> Case:
    files = [lean(folder, DECODER, branch) for branch in ("else_branch", "then_branch")]
    work = partial(decoded, states=normal(1, 1500, 384), flags={False: {}, True: {}})
    return Case(f"Whisper tiny's lean decoders, a prompt and {len(TOKENS)} tokens", files, work)


CASES = {
    "encoder": partial(encoder, False),
    "lean_encoder": partial(encoder, True),
    "merged": merged,
    "split": split,
}
