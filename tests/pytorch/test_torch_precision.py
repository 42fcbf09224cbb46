"""`optimize` and the back end in int16 and int8."""

import pickle

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")

import torch.nn.functional as F  # noqa: E402
from support import BEST, product_types  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402
from torch_models import Net, images, maps, pointwise  # noqa: E402

import hlprims as hp  # noqa: E402
from hlprims.torch import optimize  # noqa: E402

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(fast, model, *args, **kwargs):
    with torch.no_grad():
        found, expected = fast(*args, **kwargs), model(*args, **kwargs)
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("dtype", "least", "most"), [("int16", 1e-6, 2e-4), ("int8", 1e-3, 0.02)])
def test_without_samples(dtype, least, most):
    model, x = nn.Linear(32, 16).eval(), torch.randn(4, 32)
    fast = optimize(model, (x,), dtype=getattr(torch, dtype))
    assert product_types(fast) == [dtype]
    assert all(least < error(fast, model, each) < most for each in (x, x[:3]))

    compiled = torch.compile(model, backend="hlprims", options={"dtype": getattr(torch, dtype)})
    for _ in range(2):
        assert least < error(compiled, model, x) < most
        model.weight.data.normal_()


def test_a_data_loader_calibrates_every_plan_a_pickle_and_a_bundle(tmp_path):
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()
    x = maps()
    loader = DataLoader(TensorDataset(maps(14), torch.arange(14)), batch_size=4)
    fast = optimize(model, (x,), dtype=torch.int8, calibration=loader)
    assert product_types(fast) == ["int8"] * 2 and 1e-4 < error(fast, model, x) < 0.02
    hp.build(fast, tmp_path / "net", targets=[BEST])
    bundle = hp.load(tmp_path / "net")
    (built,) = bundle.run({bundle.inputs[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(built), fast(x))
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), fast(x))
    assert error(fast, model, one := maps(1)) < 0.02
    assert "calibration" not in fast.report(one)


def test_layers_that_have_one_name_and_parts_that_pytorch_runs():
    def forward(self, x, *, gain, shift=0.0):
        y = F.softshrink(F.conv2d(x, self.small)) * gain
        return F.conv2d(y, self.large) + shift

    weights = {name: nn.Parameter(torch.randn(16, 16, 1, 1)) for name in ("small", "large")}
    model, gain = Net(forward, **weights), torch.tensor([1000.0])
    given = [{0: maps(), "gain": gain} for _ in range(4)]
    fast = optimize(model, (maps(),), {"gain": gain, "shift": 1.0}, dtype="int8", calibration=given)
    assert product_types(fast) == ["int8"] * 2
    assert error(fast, model, maps(), gain=gain, shift=1.0) < 0.04


def test_calibration_leaves_a_models_state_as_it_was():
    model = pointwise(lambda self, x: self.conv(x) + self.calls.add_(1))
    model.register_buffer("calls", torch.zeros(1))
    fast = optimize(model, (maps(),), dtype=torch.int8, calibration=[maps()] * 3)
    assert error(fast, model, maps()) < 0.03


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        (maps() / 0, ValueError, "argument 'input' is not finite"),
        (maps(0), ValueError, "argument 'input' is empty"),
        (maps()[0], ValueError, r"has shape \(16, 6, 6\)"),
        (images(), ValueError, "channels"),
        (maps().double(), TypeError, "DoubleTensor"),
        (maps().numpy(), TypeError, "ndarray"),
        ({"x": maps()}, ValueError, r"it has 'x', but the example has only \['input'\]"),
        ({}, TypeError, "missing"),
    ],
)
def test_a_bad_sample_is_named(bad, kind, message):
    model = nn.Conv2d(16, 16, 1).eval()
    with pytest.raises(kind, match=f"(?s)calibration sample 1: .*{message}"):
        optimize(model, (maps(),), dtype=torch.int8, calibration=[{"input": maps()}, bad])


def test_calibration_needs_int8_and_a_sample():
    model = nn.Conv2d(16, 16, 1).eval()
    with pytest.raises(ValueError, match="only for the dtype int8, and not for float32"):
        optimize(model, (maps(),), calibration=[maps()])
    with pytest.raises(ValueError, match="calibration is empty"):
        optimize(model, (maps(),), dtype=torch.int8, calibration=[])
