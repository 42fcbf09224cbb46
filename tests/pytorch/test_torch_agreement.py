"""Random problems against PyTorch and its autograd, where it is installed."""

import numpy as np
import pytest

import hlprims as hp

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")
pytestmark = pytest.mark.torch
functional = torch.nn.functional


def draw(rng, *shape):
    return torch.tensor(rng.integers(-4, 5, shape), dtype=torch.float32, requires_grad=True)


def window(rng):
    rank = int(rng.integers(1, 4))
    kernel, stride, dilation = (rng.integers(1, top, rank) for top in (5, 4, 3))
    size = (kernel - 1) * dilation + rng.integers(1, 9, rank)
    options = {"stride": stride, "padding": rng.integers(0, kernel // 2 + 1), "dilation": dilation}
    return rank, size.tolist(), kernel.tolist(), {k: v.tolist() for k, v in options.items()}


def ours(tensor, rng):
    return hp.reorder(tensor.detach(), rng.choice(["plain", "channels_last", "blocked8"]).item())


def same(result, tensor):
    np.testing.assert_allclose(np.asarray(result), tensor.detach(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, size, kernel, options = window(rng)
    options["groups"], inputs, outputs = rng.integers(1, (4, 4, 20)).tolist()
    x = draw(rng, 2, options["groups"] * inputs, *size)
    w = draw(rng, options["groups"] * outputs, inputs, *kernel)
    bias = draw(rng, len(w))
    y = getattr(functional, f"conv{rank}d")(x, w, bias, **options)
    dy = draw(rng, *y.shape)
    y.backward(dy)
    spread = getattr(functional, f"conv_transpose{rank}d")(dy, w, **options)

    filters, options["algorithm"] = w.detach(), "direct"
    same(hp.conv(ours(x, rng), filters, bias.detach(), **options), y)
    same(hp.conv_transpose(ours(dy, rng), filters, **options), spread)
    same(hp.conv_backward_data(ours(dy, rng), filters, x.shape, **options), x.grad)
    dw, db = hp.conv_backward_weights(ours(x, rng), ours(dy, rng), w.shape, **options)
    same(dw, w.grad)
    same(db, bias.grad)


@pytest.mark.parametrize("seed", range(6))
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    rank, size, kernel, options = window(rng)
    options["ceil_mode"] = bool(seed % 2)
    x = draw(rng, 2, int(rng.integers(1, 20)), *size)
    y, places = getattr(functional, f"max_pool{rank}d")(x, kernel, return_indices=True, **options)
    dy = draw(rng, *y.shape)
    maxima, indices = hp.max_pool(ours(x, rng), kernel, return_indices=True, **options)
    same(maxima, y)
    same(indices, places)
    dx = hp.max_pool_backward(ours(dy, rng), indices, x.shape, kernel, **options)
    same(dx, *torch.autograd.grad(y, x, dy))

    del options["dilation"]
    y = getattr(functional, f"avg_pool{rank}d")(x, kernel, count_include_pad=seed < 3, **options)
    dy = draw(rng, *y.shape)
    options["divisor"] = "include_padding" if seed < 3 else "exclude_padding"
    same(hp.avg_pool(ours(x, rng), kernel, **options), y)
    same(
        hp.avg_pool_backward(ours(dy, rng), x.shape, kernel, **options),
        *torch.autograd.grad(y, x, dy),
    )
