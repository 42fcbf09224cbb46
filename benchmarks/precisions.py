"""Models in each type on one thread: their time beside the engines', and their error on real data.

An error is against ONNX Runtime's float32. The U-Net and YOLO have random weights.
"""

import argparse
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import models
import networks
import numpy as np
import onnx
import onnx_files
import serving
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx.version_converter import convert_version
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import hlprims as hp
import hlprims.onnx
from hlprims.graph.simplify import DTYPES
from hlprims.measure.models import error
from hlprims.measure.peers import engines

SEEN = "astronaut coffee rocket ihc camera brick moon page"
UNSEEN = "chelsea motorcycle_left hubble_deep_field retina coins grass clock_motion text"
"""Photographs that come with scikit-image. Errors are measured on those that calibration lacks."""
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIDE, TOKENS, PASSAGES = 224, 128, 8
PER_CHANNEL_OPSET = 13
CALIBRATED, QUANTISED = "int8, calibrated", "int8, by ONNX Runtime's quantiser"
TYPES = (*DTYPES, CALIBRATED, QUANTISED)

Inputs = dict[str, Any]
Samples = tuple[list[Inputs], list[Inputs]]
"""To measure on, and to calibrate on."""


def crops(names: str, count: int) -> list[Inputs]:
    """Return `count` squares of each photograph, normalised as ImageNet's are."""
    rng, made = np.random.default_rng(0), []
    files = {Path(file.name).stem: file for file in resources.files("skimage.data").iterdir()}
    for name in names.split():
        photo = Image.open(files[name]).convert("RGB")
        for side in rng.uniform(0.5, 1, count) * min(photo.size):
            left, top = rng.uniform(0, np.subtract(photo.size, side))
            square = photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
            pixels = (np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION
            made.append({"x": pixels.transpose(2, 0, 1)[None].copy()})
    return made


def passages(model: str, count: int) -> Iterator[Any]:
    """Yield the first tokens of some topics of Python's own manual."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = (" ".join(text.split()) for text in topics.values() if len(text) > 10 * TOKENS)
    for text in itertools.islice(texts, count):
        yield tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="np")["input_ids"]


def network(name: str) -> nn.Module:
    if name in networks.NETWORKS:
        return models.initialised(networks.NETWORKS[name]())
    if not name.startswith("timm/"):
        return onnx_files.FirstResult(transformers.AutoModel.from_pretrained(name))
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    if "mobilenet" in name:
        model = models.mobilenet_v2()
        weights = {ours: weights[theirs] for ours, theirs in timms_names(model)}
    else:
        model = networks.NETWORKS[Path(name).stem]()
    model.load_state_dict(weights)
    return model


def timms_names(mobilenet: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield our name and the checkpoint's for each of MobileNetV2's tensors."""
    depths, parts = (2, 3, 4, 3, 3, 1), ("conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3")
    blocks = [f"{stage}.{i}" for stage, depth in enumerate(depths, 1) for i in range(depth)]
    theirs = ["conv_stem", "bn1"]
    theirs += [f"blocks.0.0.{part}" for part in ("conv_dw", "bn1", "conv_pw", "bn2")]
    theirs += [f"blocks.{block}.{part}" for block in blocks for part in parts]
    ours = dict.fromkeys(key.rpartition(".")[0] for key in mobilenet.state_dict())
    layers = dict(zip(ours, [*theirs, "conv_head", "bn2", "classifier"], strict=True))
    for key in mobilenet.state_dict():
        layer, _, tensor = key.rpartition(".")
        yield key, f"{layers[layer]}.{tensor}"


def on_pictures(name: str, path: Path) -> Samples:
    if not path.exists():
        networks.export(network(name).eval(), torch.zeros(1, 3, SIDE, SIDE), str(path))
    return crops(UNSEEN, 2), crops(SEEN, 4)


def on_sentences(name: str, path: Path) -> Samples:
    if not path.exists():
        shutil.copyfile(hf_hub_download(name, "onnx/model.onnx"), path)
    made = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in passages("sentence-transformers/all-MiniLM-L6-v2", 3 * PASSAGES)
    ]
    return made[:PASSAGES], made[PASSAGES:]


def on_a_token(name: str, path: Path) -> Samples:
    """Each input is a passage's last token, with the cache of those before it."""
    if not path.exists():
        serving.export_decoder(name, str(path))
    model, steps = serving.WithCache(name).model.eval(), []
    for ids in passages(name, PASSAGES):
        with torch.no_grad():
            layers = model(torch.from_numpy(ids[:, :-1])).past_key_values.layers
        past = (each.contiguous().numpy() for k in layers for each in (k.keys, k.values))
        step = {
            "ids": ids[:, -1:],
            "mask": np.ones_like(ids),
            "positions": np.int64([[TOKENS - 1]]),
        }
        steps.append(step | {f"past{i}": each for i, each in enumerate(past)})
    return steps, []


CASES: dict[str, tuple[str, Callable[[str, Path], Samples]]] = {
    "resnet18": ("timm/resnet18.a1_in1k", on_pictures),
    "resnet50": ("timm/resnet50.a1_in1k", on_pictures),
    "mobilenet_v2": ("timm/mobilenetv2_100.ra_in1k", on_pictures),
    "unet": ("unet", on_pictures),
    "yolo": ("yolo", on_pictures),
    "vit": ("google/vit-base-patch16-224", on_pictures),
    "minilm": (serving.MINILM, on_sentences),
    "decoder": ("HuggingFaceTB/SmolLM2-135M-Instruct", on_a_token),
}
"""Each has a function that writes its file, and returns its samples."""


def quantised(path: Path, seen: list[Inputs]) -> Path:
    """A transformer's masks, sums and norms stay float32, since bytes would ruin those."""
    options = {
        "op_types_to_quantize": ["Conv", "MatMul", "Gemm"],
        "extra_options": {"MatMulConstBOnly": True},
    }
    if not (small := path.with_suffix(".int8.onnx")).exists():
        model, is_transformer = onnx.load(path), path.stem in ("vit", "minilm")
        if model.opset_import[0].version < PER_CHANNEL_OPSET:
            model = convert_version(model, PER_CHANNEL_OPSET)
        onnx.save(model, small)
        onnx_files.quantize(str(small), seen, str(small), **(options if is_transformer else {}))
    return small


def contenders(
    path: Path, x: Inputs, seen: list[Inputs], types: Sequence[str], has_isa_cap: bool
) -> Iterator[tuple[str, str, engines.Run]]:
    """Yield each engine, the type that it runs in, and its function."""
    compiled = partial(hlprims.onnx.compile, shapes={name: each.shape for name, each in x.items()})
    for dtype in (each for each in DTYPES if each in types):
        yield "hlprims", dtype, compiled(path, dtype=dtype).run
    if seen and CALIBRATED in types:
        yield "hlprims", CALIBRATED, compiled(path, dtype="int8", calibration=seen).run
    others = [(name, dtype, path) for name, dtype in engines.contenders(is_narrow=True)]
    if seen and QUANTISED in types:
        small = quantised(path, seen)
        yield "hlprims", QUANTISED, compiled(small).run
        others += [(name, QUANTISED, small) for name in engines.installed()]
    for name, dtype, file in others:
        if not (has_isa_cap and name == "ONNX Runtime"):
            yield name, dtype, engines.installed()[name](str(file), x, 1, dtype)


def measure(case: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    (name, prepare), path = CASES[case], folder / f"{case}.onnx"
    unseen, seen = prepare(name, path)
    expected = list(map(engines.onnx_runtime(str(path), unseen[0], 1, "float32"), unseen))
    results, runs = [], {}
    for engine, dtype, run in contenders(path, unseen[0], seen, options.types, options.avx2):
        results.append({"engine": engine, "dtype": dtype, "error": error(run, unseen, expected)})
        if dtype == "float32" and not results[-1]["error"] < 1e-4:
            raise SystemExit(f"{case} on {engine} is off by {results[-1]['error']:.1e}")
        runs[f"{engine}, {dtype}"] = partial(run, unseen[0])
    times = networks.best_times(runs, options.rounds).values() if options.rounds else ()
    for result, seconds in zip(results, times, strict=False):
        result["ms"] = seconds * 1e3
    return {"case": case, "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"some of {', '.join(CASES)} (default: all)")
    add("--types", nargs="+", choices=TYPES, default=TYPES, help="ours (default: all)")
    add("--avx2", action="store_true", help="cap OpenVINO and us; ONNX Runtime has no such setting")
    add("--rounds", type=int, default=8, help="turns for each contender; 0 finds only the errors")
    add("--folder", type=Path, help="where the ONNX files are kept for another run")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case {min(unknown)!r}; there are {', '.join(CASES)}")
    if options.avx2:
        os.environ |= {"HLPRIMS_MAX_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    hp.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        records = [measure(case, folder, options) for case in options.cases or CASES]
    print(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
