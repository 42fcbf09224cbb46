"""`optimize` and the back end of `torch.compile`, against PyTorch's own results."""

import copy
import importlib.metadata
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch_models import Net, agree, checked, held, images, maps, places, pointwise, residual  # noqa: E402

from hlprims.torch import convert, inference, optimize  # noqa: E402
from hlprims.torch.backend import backend  # noqa: E402

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def frozen(monkeypatch):
    """Yield a function after which any capture fails the test."""
    return lambda: monkeypatch.setattr(inference, "Capture", None)


def test_a_residual_network_is_folded_and_fused():
    model, x = residual(), images()
    fast = checked(model, x)
    assert places(fast) == [
        ("conv2d + relu", "hlprims"),
        ("max_pool2d", "hlprims"),
        ("conv2d + relu", "hlprims"),
        ("conv2d + batch_norm + add + relu", "hlprims"),
        ("adaptive_avg_pool2d", "hlprims"),
        ("copy", "hlprims"),
        ("linear", "hlprims"),
    ]
    _, *layers, total, _ = fast.report(x).splitlines()
    times = [float(line.partition("hlprims")[2].split()[0]) for line in layers]
    assert "conv mb2ic3" in layers[0] and "channels_last" in layers[0]
    assert layers[0].startswith("stem") and times[0] > 0
    assert float(total.split()[-1]) == pytest.approx(sum(times), abs=0.01)


def test_the_model_is_unchanged_and_later_changes_do_not_arrive():
    model = residual()
    before = copy.deepcopy(model)
    fast = optimize(model, (images(),))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    agree(fast, before, images())


def test_any_batch_of_two_or_more_runs_without_a_new_capture(frozen):
    model = residual()
    fast = optimize(model, (images(),))
    frozen()
    for batch in (5, 2, 17):
        agree(fast, model, images(batch))


def test_other_batches_and_strides_use_the_same_kernels():
    model = pointwise(lambda m, x: m.norm(m.conv(x)), norm=nn.BatchNorm2d(16))
    fast = optimize(model, (maps(1),))
    before = held(fast)[1]
    for x in (maps(3), maps(4)[::2], maps(1), maps(3).to(memory_format=torch.channels_last)):
        assert held(fast)[1] == before
        assert agree(fast, model, x).stride() == model(x).stride()


@pytest.mark.parametrize("first", [1, 4])
def test_a_model_that_looks_at_the_batch_size_is_followed(first):
    def forward(m, x):
        y = m.conv(x)
        return y.squeeze() if len(x) == 1 else y.cos() if x.shape[0] % 2 else y.sin()

    model = pointwise(forward)
    fast = optimize(model, (maps(first),))
    for batch in (1, 2, 3, 4, 5):
        agree(fast, model, maps(batch))


def test_another_size_of_map_is_compiled_when_it_comes():
    model = pointwise(lambda m, x: m.conv(x))
    fast = checked(model, maps())
    assert agree(fast, model, torch.randn(1, 16, 3, 5)).is_contiguous()
    with pytest.raises(ValueError, match=r"\(1, 7, 6, 6\)"):
        fast(torch.randn(1, 7, 6, 6))
    assert fast(maps(0)).shape == (0, 16, 6, 6)


def test_results_are_never_overwritten_even_from_many_threads():
    def forward(m, x):
        y = m.conv(m.conv(m.conv(x)))
        return y, m.conv(y)[:, 1:].transpose(0, 1)

    model = pointwise(forward).requires_grad_(False)
    fast, inputs = optimize(model, (maps(),)), [maps(1 + i % 7) for i in range(300)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(fast, inputs))
    torch.testing.assert_close(results, list(map(model, inputs)))


def test_buffers_are_reused_but_not_while_they_are_needed():
    def forward(m, x):
        kept = y = m.conv(x)
        for _ in range(6):
            y = m.conv(m.conv(y)) + y
        return m.conv(m.conv(y) + kept)

    fast = checked(pointwise(forward), maps())
    (workspace,) = fast._resources.workspaces
    assert len(workspace.view(0)) // maps().nbytes == 3


def test_operations_in_place_keep_their_meaning():
    def forward(m, x):
        y = m.conv(x)
        seen = y[:, :4]
        y.relu_()
        z = m.conv(y)
        z[:, 0] = 7
        m.calls += 1
        x.mul_(2)
        return seen, m.conv(z) * m.calls, y.contiguous().view(-1)

    model = pointwise(forward, calls=nn.Buffer(torch.zeros(())))
    x = maps()
    fast, ours, theirs = optimize(model, (x,)), x.clone(), x.clone()
    for _ in range(2):
        torch.testing.assert_close(fast(ours), model(theirs))
    assert torch.equal(ours, 4 * x) and model.calls == 2


def test_an_operation_that_reads_strides_sees_the_models():
    checked(pointwise(lambda m, x: m.conv(x).as_strided((5, 7), (3, 2))), maps())


def test_arguments_and_results_keep_their_structure():
    def forward(m, pair, *, scale=1.0, extra=None):
        y = m.conv(pair["x"]) + pair["y"]
        return {"y": y.sin() * scale, "rest": [extra, 3]}

    model, x = pointwise(forward), maps()
    fast = optimize(model, ({"x": x, "y": x},), {"scale": 2.0})
    agree(fast, model, {"x": maps(), "y": maps()}, scale=2.0)
    agree(fast, model, {"x": maps(3), "y": maps(1)}, extra=torch.ones(2), scale=3.0)


def test_every_activation_and_operand_is_fused():
    def forward(m, x):
        y = F.elu(F.leaky_relu(m.conv(x) * m.gain + 0.5, 0.2), 0.7)
        y = F.hardtanh(m.norm(m.prelu(F.silu(y))) - m.gain, -0.5, 2) / 3
        z = F.hardswish(F.gelu(F.mish(F.softplus(m.conv(x)).tanh()), approximate="tanh"))
        return y, F.relu6(F.hardsigmoid(m.conv(y).abs().sigmoid().clamp(min=0.6) * z))

    gain = nn.Parameter(torch.randn(16, 1, 1))
    model = pointwise(forward, gain=gain, prelu=nn.PReLU(16), norm=nn.BatchNorm2d(16))
    rows = places(checked(model, maps()))
    assert [place for name, place in rows if name != "copy"] == ["hlprims"] * 3


def test_transposed_grouped_and_other_ranks():
    def forward(m, x, volume):
        rows = m.pool(m.line(m.norm(m.up(x)).flatten(2)))
        return F.gelu(m.linear(rows)) + rows, m.solid(volume)

    model = Net(
        forward,
        up=nn.ConvTranspose2d(16, 6, 3, 2, 1, output_padding=1, groups=2),
        norm=nn.BatchNorm2d(6),
        line=nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 8, 3, padding="same", dilation=2)),
        pool=nn.AvgPool1d(3, 2, 1, count_include_pad=False),
        linear=nn.Linear(72, 72),
        solid=nn.Conv3d(2, 8, (2, 1, 1)),
    )
    fast = checked(model, maps(), torch.randn(2, 2, 3, 4, 4))
    assert [name for name, place in places(fast) if place != "hlprims"] == []
    agree(fast, model, maps(3), torch.randn(1, 2, 3, 4, 4))


def test_means_are_mapped():
    model = pointwise(lambda m, x: (m.conv(x).mean((-1, -2)), x.mean((2, 3), True), x.mean(1)))
    fast = checked(model, maps(1))
    assert [place for name, place in places(fast) if name == "mean"] == ["hlprims"] * 3
    agree(fast, model, maps(3))


def test_the_rest_is_left_to_pytorch_with_the_reason():
    def forward(m, x):
        y = torch.add(m.conv(x), x, alpha=2) + m.conv(x) * m.columns
        return (
            F.conv2d(y, x[:1]),
            F.avg_pool2d(y, 2, divisor_override=3),
            F.adaptive_avg_pool2d(y, 4),
            F.max_pool2d(y.double(), 2),
            m.conv(y[0]),
        )

    fast = checked(pointwise(forward, columns=nn.Buffer(torch.randn(6))), maps())
    assert {place for _, place in places(fast)} == {
        "hlprims",
        "PyTorch",
        "PyTorch: it has an alpha or a rounding_mode",
        "PyTorch: it has a divisor_override",
        "PyTorch: its bins differ in size",
        "PyTorch: it is float64 on cpu, for which there is no kernel",
        "PyTorch: the input has no batch axis",
    }


def test_it_pickles_and_runs_in_any_mode():
    model, x = convert(residual()), images()
    with torch.inference_mode():
        fast = optimize(model, (x,))
        y = fast(x)
    assert places(fast)[0] == ("conv2d + relu", "hlprims")
    with torch.autocast("cpu"):
        assert torch.equal(pickle.loads(pickle.dumps(fast))(x), y)
    assert not y.requires_grad and not fast.train().training and not fast.state_dict()
    with pytest.raises(RuntimeError, match=r"no gradient.*convert"):
        fast(x.requires_grad_()).sum().backward()


def test_refusals_name_the_remedy():
    model = residual()
    with pytest.raises(TypeError, match=r"\(example,\)"):
        optimize(model, images())
    model.norm.train()
    with pytest.raises(ValueError, match=r"model.norm is in training mode: call model.eval\(\)"):
        optimize(model, (images(),))
    with pytest.raises(ValueError, match="backend='hlprims'"):
        optimize(Net(lambda _, x: x if x.sum() > 0 else -x), (maps(),))


def test_the_back_end_is_registered():
    (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="hlprims")
    assert entry.load() is backend
    model = residual()
    agree(torch.compile(model, backend="hlprims"), model, images())


def test_the_back_end_follows_weights_instances_and_branches(monkeypatch):
    def forward(m, x):
        y = m.norm(m.conv(x))
        return m.conv(y).view(len(x), -1) if y.sum() > 0 else -y

    planned, program = [], inference.Program
    monkeypatch.setattr(inference, "Program", lambda *a: planned.append(a) or program(*a))
    first, second = (pointwise(forward, norm=nn.BatchNorm2d(16)) for _ in range(2))
    for model in (first, second, first):
        fast = torch.compile(model, backend=backend)
        for batch in (2, 3):
            agree(fast, model, maps(batch))
        count = len(planned)
        agree(fast, model, maps(3))
        assert len(planned) == count > 0
        model.norm.running_mean.add_(0.5)
        nn.init.normal_(model.conv.weight, std=0.1)
    with pytest.raises(RuntimeError, match="no gradient"):
        fast(maps()).sum().backward()
    with pytest.raises(Exception, match=r"call model.eval\(\)"):
        torch.compile(first.train(), backend=backend)(maps())
