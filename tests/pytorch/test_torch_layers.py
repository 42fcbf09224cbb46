"""The layers between convolutions, against PyTorch in float64."""

import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")

import torch.nn.functional as F  # noqa: E402

import hlprims as hp  # noqa: E402

pytestmark = pytest.mark.torch

MAPS, HEADS, KEYS = (2, 12, 14, 23), (2, 6, 70, 24), (2, 2, 900, 24)
partial = functools.partial
PAIRS = {
    "softmax": ([MAPS], partial(hp.softmax, axis=1), partial(F.softmax, dim=1)),
    "log softmax": ([MAPS], partial(hp.softmax, log=True), partial(F.log_softmax, dim=-1)),
    "layer norm": (
        [MAPS, MAPS[2:], MAPS[2:]],
        partial(hp.layer_norm, axis=2),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    ),
    "rms norm": (
        [MAPS, (23,)],
        partial(hp.layer_norm, rms=True, eps=0.1),
        lambda x, w: F.rms_norm(x, w.shape, w, 0.1),
    ),
    "group norm": (
        [MAPS, (12,), (12,)],
        lambda x, w, b: hp.group_norm(x, 3, w, b, post=[hp.post.swish()]),
        lambda x, w, b: F.silu(F.group_norm(x, 3, w, b)),
    ),
    "instance norm": ([MAPS], partial(hp.group_norm, groups=12), F.instance_norm),
    "mean": ([MAPS], lambda x: hp.reduce(x, "mean", (0, 2)), lambda x: x.mean((0, 2))),
    "gate": (
        [MAPS, (2, 12, 1, 1)],
        lambda x, gate: hp.elementwise(x, [hp.post.gelu(), hp.post.mul(gate)]),
        lambda x, gate: F.gelu(x) * gate,
    ),
    "attention": (
        [HEADS, KEYS, KEYS, (70, 900)],
        hp.attention,
        partial(F.scaled_dot_product_attention, enable_gqa=True),
    ),
    "causal attention": (
        [HEADS] * 3,
        partial(hp.attention, causal=True, scale=0.3),
        partial(F.scaled_dot_product_attention, is_causal=True, scale=0.3),
    ),
    **{
        f"resize {theirs} {size or scale}": (
            [MAPS],
            partial(hp.resize, size=size, scale=scale, mode=mode, coordinates=coordinates),
            partial(F.interpolate, size=size, scale_factor=scale, **theirs),
        )
        for size, scale in [((9, 46), None), (None, (1.5, 0.6))]
        for mode, coordinates, theirs in [
            ("nearest", "asymmetric", {"mode": "nearest"}),
            ("nearest", "half_pixel", {"mode": "nearest-exact"}),
            ("linear", "half_pixel", {"mode": "bilinear"}),
            ("linear", "align_corners", {"mode": "bilinear", "align_corners": True}),
        ]
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_same_as_pytorch(name):
    (shapes, ours, theirs), rng = PAIRS[name], np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    expected = theirs(*(torch.from_numpy(array).double() for array in arrays))
    np.testing.assert_allclose(ours(*arrays), expected.numpy(), 3e-6, 3e-6)
