"""Real networks with their published weights, which are downloaded once."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import agree, primitives, reference
from programs import run, tool
from support import BEST

import hlprims.onnx
from hlprims.cli import main

REASON = "{} is not installed; see `make test-torch`"
torch, transformers, hub, safetensors, cbook, image = (
    pytest.importorskip(name, reason=REASON.format(name))
    for name in (
        *("torch", "transformers", "huggingface_hub", "safetensors.torch"),
        *("matplotlib.cbook", "PIL.Image"),
    )
)

from hlprims.torch import optimize  # noqa: E402

pytestmark = pytest.mark.torch

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def photographs():
    """Return a portrait and its mirror image."""
    load_image = runpy.run_path(str(ROOT / "examples/classify.py"))["load_image"]
    x = torch.from_numpy(load_image(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    return torch.cat([x, x.flip(3)]).contiguous()


def check(found, expected):
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()
    assert torch.equal(found.topk(5).indices, expected.topk(5).indices)
    assert 652 in found[0].topk(5).indices  # a military uniform


@torch.no_grad()
def test_timms_resnet18(photographs):
    model = runpy.run_path(str(ROOT / "benchmarks/models.py"))["resnet18"]().eval()
    weights = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(safetensors.load_file(weights))
    fast = optimize(model, (photographs[:1],))
    check(fast(photographs), model(photographs))
    assert "23 kernels, 0 left to PyTorch" in repr(fast)


@torch.no_grad()
def test_transformers_resnet50(photographs):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    fast = optimize(model, (photographs[:1],))
    found, expected = fast(photographs), model(photographs)
    assert type(found) is type(expected)
    check(found.logits, expected.logits)
    assert "56 kernels, 0 left to PyTorch" in repr(fast)


def test_the_c_example_classifies_the_photograph(tmp_path):
    run(sys.executable, ROOT / "examples/resnet18.py", tmp_path)
    path, shape = tmp_path / "resnet18.onnx", "image=1x3x224x224"
    assert (
        main(
            [
                "compile",
                str(path),
                "-o",
                str(tmp_path / "resnet18"),
                "--shape",
                shape,
                "--target",
                BEST,
            ]
        )
        == 0
    )
    run(
        tool("cmake"),
        "-S",
        ROOT / "examples/model",
        "-B",
        tmp_path,
        f"-DCMAKE_PREFIX_PATH={tmp_path}/resnet18",
    )
    run(tool("cmake"), "--build", tmp_path)
    # At the network's own size there is no resampling, so ONNX Runtime sees the very same numbers.
    photo = image.open(tmp_path / "photo.ppm").resize((224, 224))
    photo.save(tmp_path / "small.ppm")
    x = (np.float32(photo) / 255 - np.float32([0.485, 0.456, 0.406])) / np.float32(
        [0.229, 0.224, 0.225]
    )
    (logits,) = reference(onnx.load(path), {"image": x.transpose(2, 0, 1)[None].copy()})
    odds = torch.from_numpy(logits).softmax(1).max().item()
    said = subprocess.check_output([tmp_path / "classify", tmp_path / "small.ppm"], text=True)
    assert f"class {logits.argmax()}, with probability {odds:.2f}" in said


def test_minilm_at_changing_sizes():
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, compiled, rng = onnx.load(path), hlprims.onnx.compile(path), np.random.default_rng(0)
    for size in ((2, 16), (3, 77)):
        mask = (np.arange(size[1]) < rng.integers(5, size[1], (size[0], 1))).astype(np.int64)
        words = {"input_ids": rng.integers(1000, 9000, size), "attention_mask": mask}
        agree(compiled, model, 1e-5, **words, token_type_ids=0 * mask)
    assert primitives(compiled).count("attention") == 6


@torch.no_grad()
def test_dinov2_through_both_front_ends(photographs, tmp_path):
    model, x = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), photographs[:1]
    fast, expected = optimize(model, (x,)), model(x).last_hidden_state
    torch.testing.assert_close(fast(x).last_hidden_state, expected, rtol=0, atol=1e-3)
    torch.onnx.export(model, (x,), tmp_path / "net.onnx", input_names=["x"], dynamo=False)
    found, _ = hlprims.onnx.compile(tmp_path / "net.onnx").run({"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=0, atol=1e-3)
