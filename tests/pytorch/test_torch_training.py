"""`functional` and `convert`, against PyTorch's own results and gradients."""

import copy
import functools
import os
import pickle
import subprocess
import sys

import pytest
from support import integers, python

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

import hlprims as hp  # noqa: E402
from hlprims.torch import convert, functional, ops  # noqa: E402

pytestmark = pytest.mark.torch

BOXES = torch.tensor([[0, 0, 0, 3, 3], [1, 1, 2, 5, 5]], dtype=torch.float32)


def tensor(*shape, last=False):
    values = torch.from_numpy(integers(*shape, seed=sum(shape)))
    return (values.to(memory_format=torch.channels_last) if last else values).requires_grad_()


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    ).to(memory_format=torch.channels_last)


def batches(count=8):
    random = torch.Generator().manual_seed(1)
    return list(
        zip(
            torch.randn(count, 4, 3, 8, 8, generator=random),
            torch.randint(4, (count, 4), generator=random),
            strict=True,
        )
    )


def losses(model, data):
    optimiser, found = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for x, labels in data:
        optimiser.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return found


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "shapes", "last", "options"),
    [
        ("conv2d", [(2, 8, 7, 6), (8, 4, 3, 2), (8,)], True, {"stride": (2, 1), "groups": 2}),
        ("conv1d", [(4, 9), (5, 4, 2)], False, {"padding": "same", "dilation": 3}),
        (
            "conv_transpose2d",
            [(2, 8, 3, 3), (8, 4, 2, 2), (4,)],
            True,
            {"stride": (2, 1), "padding": (1, 0), "output_padding": 1, "dilation": (1, 2)},
        ),
        ("max_pool2d", [(2, 8, 6, 5)], True, {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
        ("max_pool1d", [(2, 3, 9)], False, {"kernel_size": 3, "stride": 2, "return_indices": True}),
        (
            "avg_pool3d",
            [(1, 2, 4, 4, 5)],
            False,
            {"kernel_size": 2, "padding": (0, 0, 1), "count_include_pad": False},
        ),
        ("linear", [(2, 2, 8), (4, 8), (4,)], False, {}),
    ],
)
def test_results_and_gradients_are_exactly_pytorchs(name, shapes, last, options):
    inputs = [tensor(*shape, last=last and len(shape) == 4) for shape in shapes]

    def outcome(module):
        results = getattr(module, name)(*inputs, **options)
        y = results[0] if isinstance(results, tuple) else results
        layout = y.ndim == 4 and y.is_contiguous(memory_format=torch.channels_last)
        return results, layout, torch.autograd.grad(y, inputs, tensor(*y.shape))

    torch.testing.assert_close(outcome(functional), outcome(F), rtol=0, atol=0)


def test_roi_pooling_and_its_gradient():
    x = tensor(2, 8, 6, 6, last=True)
    y = functional.roi_pool(x, BOXES, 2)
    crops = (x[:1, :, :4, :4], x[1:, :, 2:, 1:])
    expected = torch.cat([F.adaptive_max_pool2d(crop, 2) for crop in crops])
    assert torch.equal(y, expected)
    assert torch.equal(y, functional.roi_pool(x, [BOXES[:1, 1:], BOXES[1:, 1:]], (2, 2)))
    dy = tensor(*y.shape)
    assert torch.equal(*(torch.autograd.grad(result, x, dy)[0] for result in (y, expected)))


def test_bilinear_roi_pooling_samples_the_corners():
    x = tensor(1, 8, 6, 6, last=True)
    y = functional.roi_pool(x, torch.tensor([[0.0, 0, 0, 1, 1]]), 2, method="bilinear")
    corners = x[:, :, ::5, ::5]
    assert torch.equal(y, corners)
    assert torch.equal(*(torch.autograd.grad(result.sum(), x)[0] for result in (y, corners)))


@pytest.mark.parametrize(
    ("operator", "shapes", "options"),
    [
        ("conv", [(2, 8, 7, 6), (8, 4, 3, 2), (8,)], ([2, 1], [0, 0], [0, 0], [1, 1], 2)),
        ("conv_transpose", [(2, 8, 3, 3), (8, 4, 2, 2), (4,)], ([2, 1], [1, 0], [1, 1], [1, 2], 1)),
        ("max_pool", [(2, 8, 6, 5)], (True, [2, 2], [2, 2], [1, 1], [1, 1], True)),
        ("avg_pool", [(4, 8, 4, 4)], ("include_padding", [4, 4], [4, 4], [0, 0], [1, 1], False)),
        ("roi_pool", [(2, 8, 6, 6)], (BOXES, [2, 2], 1.0, "max", "float")),
        ("linear", [(4, 8), (4, 8), (4,)], ()),
    ],
)
def test_opcheck(operator, shapes, options):
    inputs = [tensor(*shape, last=len(shape) == 4) for shape in shapes]
    outcomes = torch.library.opcheck(getattr(ops, operator), (*inputs, *options))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_kernels_work_on_the_tensors_own_memory(monkeypatch):
    model, data, addresses = convert(network()), batches(1), []
    losses(model, data)
    monkeypatch.setattr(hp.Plan, "_check_and_run", None)  # the only way to a copy
    conv = hp.conv
    monkeypatch.setattr(
        hp,
        "conv",
        lambda *arrays, out, **options: (
            addresses.append([array.ctypes.data for array in (*arrays, out)]),
            conv(*arrays, out=out, **options),
        ),
    )
    y = model[0](x := data[0][0])
    assert addresses == [[t.data_ptr() for t in (x, model[0].weight, model[0].bias, y)]]
    losses(model, data)


def test_the_loss_follows_pytorchs_step_for_step():
    ours, theirs, data = convert(network()), network(), batches(4) * 5
    found, expected = losses(ours, data), losses(theirs, data)
    assert found == pytest.approx(expected, rel=1e-4) and found[-1] < found[3]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)


def test_convert_keeps_the_model():
    model = network()
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert convert(convert(model)) is model and isinstance(model[0], nn.Conv2d)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert repr(model).count("hlprims.") == 5
    model = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    x = batches(1)[0][0]
    assert "hlprims" in model[0](x).grad_fn.name()
    assert torch.equal(model.double()(x.double()), network().double()(x.double()))


def test_converted_layers_keep_their_options():
    x = tensor(2, 8, 3, 3, last=True)
    for layer, options in [
        (nn.Conv2d(8, 8, 1, padding=1, padding_mode="reflect"), {}),
        (nn.ConvTranspose2d(8, 4, 2, (2, 1), (1, 0), dilation=(1, 2)), {"output_size": [5, 5]}),
        (nn.AvgPool2d(2, divisor_override=3), {}),
        (nn.AdaptiveAvgPool2d((None, 2)), {}),
    ]:
        expected = layer(x, **options)
        torch.testing.assert_close(convert(layer)(x, **options), expected)


def test_a_converted_model_compiles_whole():
    model, data = torch.compile(convert(network()), backend="aot_eager", fullgraph=True), batches(3)
    assert losses(model, data) == pytest.approx(losses(network(), data), rel=1e-4)


def test_bad_arguments_are_explained():
    x, w = tensor(2, 8, 7, 6), tensor(8, 4, 3, 2)
    for error, words, call in [
        (TypeError, "float64", lambda: functional.conv2d(x.double(), w)),
        (ValueError, "8 channels", lambda: functional.conv2d(x, w)),
        (ValueError, "stride", lambda: functional.conv2d(x, w, stride=0, groups=2)),
        (ValueError, "3 axes", lambda: functional.conv1d(x, w)),
        (ValueError, "window covers 9", lambda: functional.max_pool2d(x, 9)),
        (ValueError, "do not fit", lambda: functional.linear(x, tensor(3, 5))),
        (ValueError, r"\(R, 5\)", lambda: functional.roi_pool(x, BOXES[:, 1:], 2)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_it_trains_beside_forked_workers_that_use_it_too(threads):
    threads(2)
    model, data = convert(network()), batches()
    expected = losses(copy.deepcopy(model), data)

    def collate(samples):
        x, labels = torch.utils.data.default_collate(samples)
        with torch.no_grad():
            return x, labels, model[0](x)

    samples = TensorDataset(*map(torch.cat, zip(*data, strict=True)))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    first = network()[0]

    def checked():
        for x, labels, y in DataLoader(samples, 4, collate_fn=collate, **options):
            torch.testing.assert_close(y, first(x))
            yield x, labels

    assert losses(model, checked()) == expected


def test_kernels_run_on_pytorchs_threads_and_on_our_own_after_a_fork():
    python("""
        import os, pathlib, signal, torch, hlprims.torch
        hp.set_num_threads(2), torch.set_num_threads(2)

        def ours():
            names = pathlib.Path("/proc/self/task").glob("*/comm")
            return sum("hlprims" in name.read_text() for name in names)

        x = np.arange(2**21, dtype=np.float32).reshape(8, 16, 128, 128)
        pool = lambda: hlprims.torch.functional.max_pool2d(torch.from_numpy(x), 2).numpy()
        assert (pool() == x[..., 1::2, 1::2]).all() and ours() == 0
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not ((pool() == x[..., 1::2, 1::2]).all() and ours() == 1))
        assert os.waitpid(child, 0)[1] == 0
        hp.max_pool(x, 2, return_indices="window")
        assert ours() == 1
    """)


def test_distributed_data_parallel(tmp_path):
    losses(convert(network()), batches(1))  # so that the two need not both compile
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    (ours, theirs), (other, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(ours, other, rtol=0, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    assert not torch.allclose(ours[0], network()[0].weight)


def train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    models = convert(network()), network()
    for model in models:
        losses(nn.parallel.DistributedDataParallel(model), batches()[rank::2])
    torch.save(
        [[p.detach() for p in model.parameters()] for model in models], f"{folder}/{rank}.pt"
    )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train_one_rank(int(sys.argv[1]), sys.argv[2])


def test_training_under_autocast_runs_on_our_kernels():
    ours, theirs, data = convert(network()), network(), batches()
    with torch.autocast("cpu", cache_enabled=False):
        expected = losses(theirs, data)
        with torch.profiler.profile() as profile:
            found = losses(ours, data)
    ran = {event.key for event in profile.key_averages()}
    passes = ("conv", "conv_backward_data", "conv_backward_weights", "linear", "max_pool")
    assert {f"hlprims::{name}" for name in passes} <= ran
    assert not {"aten::convolution", "aten::convolution_backward", "aten::addmm"} & ran
    assert found == pytest.approx(expected, rel=0.03)
    assert all(parameter.grad.dtype == torch.float32 for parameter in ours.parameters())


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_each_layer_pytorchs_type(dtype, cast):
    layers = {
        4: [nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 4, 2), nn.Linear(4, 3), nn.AvgPool2d(2)],
        5: [nn.MaxPool3d(2), nn.AvgPool3d(2), nn.AdaptiveAvgPool3d(1)],
    }
    for rank, layer in ((axes, each) for axes in layers for each in layers[axes]):
        x = tensor(*[4] * rank).to(dtype)
        with torch.autocast("cpu", cast):
            expected, found = layer(x), convert(copy.deepcopy(layer))(x)
        torch.testing.assert_close(found, expected, rtol=0.02, atol=0.03)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_bfloat16_gradients_are_rounded_once(name):
    def gradients(function, dtype):
        given = [tensor(2, 6, 9, 9, last=True), tensor(6, 6, 3, 3), tensor(6)]
        y = function(*(t.to(dtype) for t in given), stride=2)
        return [y, *torch.autograd.grad(y, given, tensor(*y.shape).to(dtype))]

    ours = functools.partial(getattr(functional, name), algorithm="direct")
    exact = gradients(getattr(F, name), torch.float32)
    for found, expected in zip(gradients(ours, torch.bfloat16), exact, strict=True):
        assert torch.equal(found.bfloat16(), expected.bfloat16())
