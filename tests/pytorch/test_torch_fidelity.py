"""A model gives eager PyTorch's answer or a clear error, whatever it does besides its layers."""

import copy
import io
import random

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch_models import Net, agree, checked, maps, places, pointwise  # noqa: E402

import hlprims as hp  # noqa: E402
from hlprims.torch import convert, optimize  # noqa: E402

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def normalised():
    return pointwise(lambda m, x: m.norm(m.conv(x)), norm=nn.BatchNorm2d(16))


def fused_step(model):
    model(maps()).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01, fused=True).step()


CHANGES = {
    "statistics": lambda model: (model.train()(maps() * 3), model.eval()),
    "fused optimiser": fused_step,
    "one element through data": lambda model: model.conv.weight.data[-1, -1].add_(1),
    "new data": lambda model: setattr(model.conv.weight, "data", torch.randn(16, 16, 1, 1)),
    "numpy": lambda model: model.conv.bias.detach().numpy().fill(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_back_end_sees_every_change_to_a_weight(change):
    model, x = normalised(), maps()
    fast = torch.compile(model, backend="hlprims")
    before = agree(fast, model, x)
    CHANGES[change](model)
    assert not torch.allclose(agree(fast, model, x), before)


def test_frozen_weights_are_packed_once():
    model, x = normalised(), maps()
    fast = torch.compile(model, backend="hlprims", options={"freeze": True})
    before = agree(fast, model, x)
    model.conv.weight.data.zero_()
    with torch.no_grad():
        assert torch.equal(fast(x), before)


@pytest.mark.filterwarnings("error:hlprims leaves")
@pytest.mark.parametrize(
    "arguments", [{"dynamic": True}, {"mode": "reduce-overhead"}, {"fullgraph": True}]
)
def test_the_usual_arguments_of_compile(arguments):
    model = pointwise(
        lambda m, x: F.leaky_relu(m.last(m.drop(m.norm(m.conv(x)))), m.slope),
        norm=nn.BatchNorm2d(16),
        drop=nn.Dropout(),
        last=nn.LayerNorm(6),
        slope=0.1,
    )
    fast = torch.compile(model, backend="hlprims", **arguments)
    for batch, model.slope in [(2, 0.1), (1, 0.1), (3, 0.4)]:
        agree(fast, model, maps(batch))


def test_the_back_end_under_autocast_and_with_anothers_options():
    model, x = normalised().requires_grad_(False), maps()
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="ignores the options max_autotune"):
        fast = torch.compile(model, backend="hlprims", options={"max_autotune": True})
        torch.testing.assert_close(fast(x), model(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("first", [1, 3])
def test_a_batch_of_one_is_squeezed_and_broadcast(first):
    model = pointwise(lambda m, x: (m.conv(x).mean((2, 3)).squeeze(), m.conv(x)[1:].squeeze(0)))
    fast = optimize(model, (maps(first),))
    for batch in (1, 2, 3):
        agree(fast, model, maps(batch))


def test_the_strides_of_an_input_are_not_assumed():
    def forward(m, x):
        y = m.conv(x) * x.stride(1) + x.storage_offset()
        return y, x.contiguous().view(-1), y.as_strided((9,), (5,))

    model = pointwise(forward)
    fast = checked(model, maps())
    for x in (maps().to(memory_format=torch.channels_last), maps(3)[1:], maps().transpose(2, 3)):
        agree(fast, model, x)


@pytest.mark.parametrize("example_is_aliased", [False, True])
def test_aliases_between_inputs_are_not_assumed(example_is_aliased):
    def forward(m, a, b):
        before = m.conv(b)
        a.mul_(2)
        return before + m.conv(b) + (a is b)

    model, x = pointwise(forward), maps()
    fast = optimize(model, (x, x if example_is_aliased else maps()))
    for second in (lambda x: x, lambda x: x[:], torch.clone):
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close(fast(ours, second(ours)), model(theirs, second(theirs)))


def accumulate(m, x):
    m.total = m.total + m.conv(x)
    return m.total


def count(m, x):
    m.calls += 1
    return m.conv(x) * (m.calls > 100)


def remember(m, x):
    m.frames.append(m.conv(x))
    return sum(m.frames[-2:])


def calibrate(m, x):
    m.scale = x.std() if m.scale is None else m.scale
    return m.conv(x) / m.scale


@pytest.mark.parametrize(
    ("forward", "parts", "cause"),
    [
        (accumulate, {"total": torch.zeros(())}, "total"),
        (count, {"calls": 0}, "calls"),
        (remember, {"frames": []}, "frames"),
        (calibrate, {"scale": None}, "scale"),
        (lambda m, x: m.conv(x) * random.random(), {}, "random generator"),
    ],
)
def test_state_in_python_is_refused_by_name(forward, parts, cause):
    with pytest.raises(ValueError, match=f"keeps state between calls in .*{cause}"):
        optimize(pointwise(forward, **parts), (maps(),))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_attributes_that_hold_no_history_are_fine():
    def forward(m, x):
        if m.size != x.shape[-1]:
            m.size, m.ramp = x.shape[-1], torch.arange(x.shape[-1])
        m.last = m.normed(x) + m.ramp
        return m.last if random.random() < 2 else x

    model = Net(forward, normed=nn.utils.weight_norm(nn.Conv2d(16, 16, 1)), size=0)
    agree(checked(model, maps()), model, torch.randn(3, 16, 3, 5))


def test_state_in_tensors_is_kept_across_captures():
    def forward(m, x):
        m.plain.add_(1)
        m.held = m.held + 1
        F.batch_norm(x, m.mean, m.variance, training=True)
        return F.batch_norm(m.conv(x), m.mean, m.variance) * m.plain + m.held

    buffers = {"held": torch.zeros(()), "mean": torch.zeros(16), "variance": torch.ones(16)}
    model = pointwise(
        forward, plain=torch.ones(()), **{k: nn.Buffer(v) for k, v in buffers.items()}
    )
    fast = optimize(model, (maps(),))
    for batch in (2, 1, 2, 1):
        agree(fast, model, maps(batch) + 5)


@torch.library.custom_op("hlprims_tests::memory", mutates_args=())
def memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


memory.register_fake(lambda x: x.new_empty(x.numel()))


def written_through(view):
    def forward(m, x):
        y = m.conv(x)
        view(y).zero_()
        return m.conv(y)

    return forward


def written_copy(m, x):
    y = m.conv(x)
    y.permute(0, 2, 3, 1).reshape(-1).zero_()
    return m.conv(y)


def written_between(m, x):
    x = x + 1
    y = m.conv(x)
    x.zero_()
    return y.relu() + m.conv(x)


FOREIGN = {
    "custom operator": lambda m, x: memory(m.conv(x)),
    "custom operator, further on": lambda m, x: memory(torch.cat([m.conv(x).sin()] * 2, 1)[:1]),
    "view_as": lambda m, x: m.conv(x).view_as(x.flatten(1)),
    "view as complex": lambda m, x: torch.view_as_complex(m.conv(x).unflatten(-1, (3, 2))),
    "random numbers": lambda m, x: F.dropout(m.conv(x), 0.5),
    "idle dropout": written_through(lambda y: F.dropout(y, training=False)),
    "view": written_through(lambda y: y.view(-1)[::3]),
    "chunk": written_through(lambda y: y.chunk(2, 1)[1]),
    "contiguous": written_through(torch.Tensor.contiguous),
    "reshape that copies": written_copy,
    "input of a layer": written_between,
    "results": lambda m, x: (m.conv(x)[:, ::2], m.conv(x).sin().mT, m.conv(x).mean((2, 3), True)),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", FOREIGN)
def test_other_code_sees_eager_strides_and_aliases(name, last):
    model, x = pointwise(FOREIGN[name]).requires_grad_(False), maps()
    if last and name not in ("view_as", "view as complex", "view"):
        x = x.to(memory_format=torch.channels_last)
    fast, outcomes = optimize(model, (x,)), []
    assert ("conv2d", "hlprims") in [(name[:6], place) for name, place in places(fast)]
    for module in (fast, model):
        torch.manual_seed(1)
        outcomes.append(module(x))
    torch.testing.assert_close(*outcomes, check_stride=True)


def test_group_norm_keeps_its_accuracy():
    model = pointwise(lambda m, x: m.norm(m.conv(x) + 300), norm=nn.GroupNorm(2, 16))
    x = torch.randn(1, 16, 48, 48)
    torch.testing.assert_close(optimize(model, (x,))(x), model(x), rtol=0, atol=1e-3)


def test_a_view_outlives_a_graph_break():
    def forward(m, x):
        y = m.conv(x)
        rows = y.flatten(2)
        torch._dynamo.graph_break()
        rows[..., 0] = 9
        return y

    model = pointwise(forward)
    agree(torch.compile(model, backend="hlprims"), model, maps())


def test_an_optimised_model_under_other_transforms():
    model, x, v = normalised(), maps(), maps()
    fast, (y, tangent) = optimize(model, (x,)), torch.func.jvp(model, (x,), (v,))
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, v)))
    torch.testing.assert_close([dual.tangent, torch.func.jvp(fast, (x,), (v,))[1]], [tangent] * 2)
    for wrapped in (torch.jit.trace(fast, v), torch.compile(fast, backend="eager")):
        torch.testing.assert_close(wrapped(x), y)


def test_winograd_is_the_users_to_refuse_or_to_demand():
    conv = nn.Conv2d(32, 32, 3, bias=False).eval().to(memory_format=torch.channels_last)
    conv.weight.data.copy_(torch.randint(-4, 5, conv.weight.shape))
    model, x = nn.Sequential(conv, nn.Conv2d(32, 32, 1)).eval(), torch.randn(1, 32, 28, 28).round()
    nn.init.dirac_(model[1].weight), nn.init.zeros_(model[1].bias)
    exact = F.conv2d(x.double(), conv.weight.double()).float()
    for algorithm in ("direct", "winograd"):
        for fast in (
            optimize(model, (x,), algorithm=algorithm),
            convert(copy.deepcopy(model), algorithm=algorithm),
            torch.compile(model, backend="hlprims", options={"algorithm": algorithm}),
        ):
            torch.testing.assert_close(fast(x), exact, rtol=0, atol=1e-2)
            assert torch.equal(fast(x), exact) == (algorithm == "direct")
    with pytest.raises(ValueError, match="did you mean 'direct'"):
        convert(model, algorithm="Direct")


def test_weights_of_one_sign_keep_the_sign_of_the_result():
    box = nn.Conv2d(32, 32, 3, padding=1, bias=False).eval().to(memory_format=torch.channels_last)
    nn.init.constant_(box.weight, 0.3)
    x = (torch.rand(1, 1, 28, 28) > 0.95) * torch.rand(1, 32, 28, 28)
    w, last = box.weight.detach(), x.to(memory_format=torch.channels_last)
    assert hp.conv(last, w, padding=1, algorithm="winograd").min() < 0
    assert optimize(box, (x,))(x).min() == convert(box)(last).min() == 0


# Converted models


def layers():
    return [
        (nn.Conv1d(4, 4, 2), (2, 4, 5)),
        (nn.Conv2d(4, 4, 2, stride=2), (2, 4, 5, 5)),
        (nn.ConvTranspose2d(4, 4, 2, stride=2), (2, 4, 3, 3)),
        (nn.MaxPool1d(2), (2, 4, 5)),
        (nn.MaxPool2d((3, 2), 2, 1, (1, 2)), (2, 4, 5, 5)),
        (nn.AvgPool1d(2), (2, 4, 5)),
        (nn.AvgPool3d(2), (2, 4, 2, 3, 4)),
        (nn.AdaptiveAvgPool2d(1), (2, 4, 5, 5)),
        (nn.Linear(5, 3), (2, 4, 5)),
    ]


@pytest.mark.parametrize(("layer", "shape"), layers(), ids=lambda v: type(v).__name__)
def test_a_converted_layers_strides_and_derivatives(layer, shape):
    ours = convert(copy.deepcopy(layer))
    x, v = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1), torch.randn(shape)

    def outcome(module):
        source = x.clone().requires_grad_()
        wrt = [source, *module.parameters()]
        first = torch.autograd.grad(module(source).pow(3).sum(), wrt, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), wrt)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(
                module(forward_ad.make_dual(v, x.contiguous()))
            ).tangent
        strides = [module(given).stride() for given in (x, v, source)]
        return second, tangent, torch.func.jvp(module, (v,), (v,)), strides

    torch.testing.assert_close(outcome(ours), outcome(layer), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_converted_model_is_exported_traced_and_scripted():
    parts = (nn.Conv2d(16, 16, 1), nn.ConvTranspose2d(16, 4, 2), nn.MaxPool2d(2), nn.AvgPool2d(2))
    model = nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()
    x, ours = maps(), convert(copy.deepcopy(model))
    scripted = io.BytesIO()
    torch.jit.save(torch.jit.script(ours), scripted)
    for other in (
        torch.export.export(ours, (maps(),)).module(),
        torch.fx.symbolic_trace(ours),
        torch.jit.trace(ours, maps()),
        torch.jit.load(io.BytesIO(scripted.getvalue())),
    ):
        assert "hlprims::" not in str(other.graph)
        torch.testing.assert_close(other(x), model(x))
    torch.onnx.export(ours, (x,), io.BytesIO(), dynamo=False)


def test_storage_can_be_freed_and_then_is_not_read():
    conv, x = convert(nn.Conv2d(16, 16, 1)), maps()
    y = conv(x)
    for tensor in (x, y, conv.weight):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(BufferError, match="its storage may have been freed"):
        conv(maps())
