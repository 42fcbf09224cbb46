"""Real networks with their published weights, which are downloaded once."""

import runpy
from pathlib import Path

import pytest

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

ROOT = Path(__file__).parent.parent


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
