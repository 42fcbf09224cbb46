"""openai/whisper-tiny as Optimum exports it: the encoder, and the decoder token by token."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from real_cases import Arrays, Case, Run, made, one_call

file = partial(hf_hub_download, "Xenova/whisper-tiny", subfolder="onnx")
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


def encoder(_: Path) -> Case:
    inputs = {"input_features": normal(1, 80, 3000) / 2}
    return one_call("Whisper tiny's encoder, 30 s", file("encoder_model.onnx"), inputs)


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
        [file("decoder_model_merged.onnx")],
        lambda run: decoded(run, run, states, flags),
    )


def write_branch(name: str, path: str) -> None:
    """The merged file is one If, whose branches are the decoders without a cache and with it."""
    model = onnx.load(file("decoder_model_merged.onnx"))
    graph = model.graph
    branch = next(each.g for each in graph.node.pop().attribute if each.name == name)
    graph.node.extend(branch.node)
    graph.initializer.extend(branch.initializer)
    graph.ClearField("output")
    graph.output.extend(branch.output)
    graph.input.pop()
    onnx.save(model, path)


def split(folder: Path) -> Case:
    names = "else_branch", "then_branch"
    files = [made(folder / f"whisper_{n}.onnx", partial(write_branch, n)) for n in names]
    work = partial(decoded, states=normal(1, 1500, 384), flags={False: {}, True: {}})
    return Case(f"Whisper tiny's two decoders, a prompt and {len(TOKENS)} tokens", files, work)


CASES = {"encoder": encoder, "merged": merged, "split": split}
