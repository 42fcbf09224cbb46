"""PyTorch on the graph: transformers, changing sizes, bfloat16, exported programs, bundles."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")

import torch.nn.functional as F  # noqa: E402
from support import BEST  # noqa: E402
from torch import nn  # noqa: E402
from torch_models import Net, agree, checked, held, images, maps, places, pointwise, residual  # noqa: E402

import hlprims as hp  # noqa: E402
from hlprims.torch import inference, optimize  # noqa: E402

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def encoder():
    def forward(m, tokens):
        batch, length = tokens.shape
        x = m.norm(m.words(tokens) + m.places(torch.arange(length)))
        q, k, v = m.project(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, (tokens != 0)[:, None, None])
        return F.gelu(m.mix(heads.transpose(1, 2).reshape(batch, length, -1))) + x

    tables = {"words": nn.Embedding(9, 16), "places": nn.Embedding(99, 16)}
    return Net(
        forward, norm=nn.LayerNorm(16), project=nn.Linear(16, 48), mix=nn.Linear(16, 16), **tables
    )


def is_all_ours(fast):
    return {place for _, place in places(fast)} == {"hlprims"}


def types_of(fast, word):
    return ["bfloat16" in row for row in fast.report().splitlines() if f"  {word} " in row]


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (
            encoder,
            lambda: [
                torch.randint(9, size) for size in ((2, 12), (3, 5), (2, 70), (1, 12), (1, 30))
            ],
        ),
        (
            lambda: pointwise(lambda m, x: m.conv(m.conv(x).relu() * x.mean((2, 3), True))),
            lambda: [
                torch.randn(n, 16, h, w)
                for n, h, w in ((2, 6, 6), (3, 9, 4), (2, 20, 33), (1, 6, 6), (1, 7, 5))
            ],
        ),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_with_dynamic_a_new_size_is_neither_planned_nor_compiled(make, calls, order):
    model, (first, *others) = make(), calls()[::order]
    fast = optimize(model, (first,), dynamic=True)
    before = held(fast)
    for x in (first, *others):
        agree(fast, model, x)
    assert held(fast) == before and "PyTorch:" not in fast.report()


@pytest.mark.parametrize(
    ("forward", "plans"),
    [
        (lambda m, x: m.conv(F.interpolate(m.conv(x), scale_factor=3)), 1),
        (lambda m, x: m.conv(x + torch.arange(x.shape[3]).sin()) / x.shape[2], 1),
        (lambda m, x: m.conv(m.conv(x).cumsum(2))[..., x.shape[3] - 2] + 1, 1),
        (lambda m, x: m.conv(x) * x.shape[2] ** -0.5, 3),
        (lambda m, x: m.conv(x) * int(x.shape[2] * x.shape[3]), 3),
    ],
)
def test_only_a_size_that_no_expression_follows_is_planned_again(forward, plans):
    model = pointwise(forward)
    fast = optimize(model, (torch.randn(2, 16, 6, 5),), dynamic=True)
    before, kernels = held(fast)
    for size in ((9, 7), (6, 5), (20, 11), (9, 7)):
        agree(fast, model, torch.randn(2, 16, *size))
    assert len(held(fast)[0]) == len(before) + plans - 1 and held(fast)[1] == kernels


def test_the_back_end_leaves_a_number_free(monkeypatch):
    model = pointwise(lambda m, x, count: m.conv(x) + count)
    fast = torch.compile(model, backend="hlprims", dynamic=True)
    agree(fast, model, maps(), 5)
    monkeypatch.setattr(inference, "Program", None)
    agree(fast, model, maps(3), 9)


@pytest.mark.parametrize(
    ("width", "how"),
    [
        (6, {"scale_factor": (1, 1.500001)}),
        (6, {"scale_factor": (1, 2.1)}),
        (6, {"scale_factor": (1, 1.1)}),
        (26, {"size": (130, 22)}),
    ],
)
def test_the_nearest_pixel_is_the_one_that_pytorch_takes(width, how):
    # Which pixel it takes depends on the layout, once the map is large.
    model = pointwise(lambda m, x: F.interpolate(m.conv(x), **how))
    checked(model, torch.randn(1, 16, 130, width))


def test_a_bad_token_is_an_error():
    fast = checked(encoder(), torch.randint(9, (2, 12)))
    for token in (9, -1):
        with pytest.raises(RuntimeError, match="out of range"):
            fast(torch.full((2, 12), token))


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)


@torch.no_grad()
def test_each_way_to_bfloat16():
    model, x = residual(), images()
    asked = optimize(model, (x,), dtype=torch.bfloat16)
    close(asked(x), model(x))
    narrow = copy.deepcopy(model).bfloat16()
    given = optimize(narrow, (x.bfloat16(),))
    close(given(x.bfloat16()), narrow(x.bfloat16()))
    with torch.autocast("cpu"):
        following = optimize(model, (x,))
        close(following(x), model(x))
    for fast in (asked, given, following):
        assert is_all_ours(fast) and types_of(fast, "conv") == [True] * 3
    agree(following, model, x)


@torch.no_grad()
def test_a_region_under_autocast():
    def forward(m, x):
        with torch.autocast("cpu"):
            y = torch.addbmm(x[0, 0], m.conv(x)[0, :2], x[1, :2])
        return y, m.conv(x)

    model, x = pointwise(forward), maps()
    fast = optimize(model, (x,))
    close(fast(x), model(x))
    assert types_of(fast, "conv") == [True, False]


@pytest.mark.parametrize("is_inner", [False, True])
@torch.no_grad()
def test_the_back_end_obeys_a_region_of_autocast(is_inner):
    def forward(m, x):
        with torch.autocast("cpu", enabled=is_inner):
            y = m.conv(x)
        return y, m.conv(x)

    model, x = pointwise(forward), maps()
    with torch.autocast("cpu", enabled=not is_inner):
        found, expected = torch.compile(model, backend="hlprims")(x), model(x)
    close(found, expected)
    torch.testing.assert_close(found[is_inner], expected[is_inner])


def test_a_bundles_inputs_come_in_the_order_of_the_parameters(tmp_path):
    class Shifted(nn.Module):
        def forward(self, x, bias):
            return x.softmax(0) - bias

    given = {"bias": torch.randn(5), "x": torch.randn(5)}
    fast = optimize(Shifted().eval(), (), given)
    bundle = hp.load(hp.build(fast, tmp_path / "net", targets=[BEST]))
    assert [each.name for each in bundle.inputs] == ["x", "bias"]
    (found,) = bundle.run({name: tensor.numpy() for name, tensor in given.items()})
    torch.testing.assert_close(torch.from_numpy(found), Shifted()(**given))


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_an_exported_program(is_decomposed):
    model = residual()
    exported = torch.export.export(
        model, (images(),), dynamic_shapes=(({0: torch.export.Dim.AUTO},),)
    )
    fast = optimize(exported.run_decompositions() if is_decomposed else exported)
    for batch in (2, 5):
        agree(fast, model, images(batch))
    assert is_all_ours(fast) and len(places(fast)) == 7


def test_an_exported_program_keeps_its_sizes_and_its_mode():
    fast = optimize(torch.export.export(pointwise(lambda m, x: m.conv(x) * len(x)), (maps(),)))
    with pytest.raises(ValueError, match="cannot capture"):
        fast(maps(3))
    with pytest.raises(ValueError, match="training mode"):
        optimize(torch.export.export(residual().train(), (images(),)))


def test_a_bundle(tmp_path):
    model, tokens = encoder(), torch.randint(9, (2, 12))
    bundle = hp.load(hp.build(optimize(model, (tokens,)), tmp_path / "net", targets=[BEST]))
    (found,) = bundle.run({bundle.inputs[0].name: tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(tokens))
    with pytest.raises(ValueError, match=r"no PyTorch.*\n.*cumprod"):
        hp.build(
            optimize(pointwise(lambda m, x: m.conv(x).cumprod(1)), (maps(),)), tmp_path / "other"
        )
