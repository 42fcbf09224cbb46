"""Users' operators and schedules in an optimised module."""

import pickle

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")

from own_primitive import ENTRY, expected, integers, mix  # noqa: E402
from torch import Tensor, nn  # noqa: E402

import hlprims as hp  # noqa: E402
import hlprims.torch  # noqa: E402
from hlprims.engine.registry import PRIMITIVES  # noqa: E402
from hlprims.torch.registered import REGISTERED  # noqa: E402

pytestmark = pytest.mark.torch


@torch.library.custom_op("tests::mix", mutates_args=())
def torch_mix(a: Tensor, b: Tensor, w: Tensor, shift: int = 2) -> tuple[Tensor, Tensor]:
    return torch.einsum("io,nix->nox", w, a + b).contiguous() + shift, a - b


@torch_mix.register_fake
def _(a, b, w, shift=2):
    return a.new_empty(a.shape[0], w.shape[1], a.shape[2]), torch.empty_like(a)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.from_numpy(integers(4, 3)))

    def forward(self, a, b):
        return torch_mix(a, b, self.w)


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    monkeypatch.setitem(PRIMITIVES, "mix", ENTRY)
    yield
    REGISTERED.clear()


def test_a_registered_operator_at_free_sizes_and_in_a_bundle(tmp_path):
    hlprims.torch.register(torch_mix)(mix)
    example = tuple(torch.from_numpy(integers(2, 4, 5, seed=seed)) for seed in (0, 1))
    fast = hlprims.torch.optimize(Mixer().eval(), example, dynamic=True)
    a, b = integers(3, 4, 37), integers(3, 4, 37, seed=1)
    found = fast(torch.from_numpy(a), torch.from_numpy(b))
    bundled = hp.load(hp.build(fast, tmp_path / "net", targets=["generic"])).run({"a": a, "b": b})
    for ours, built, wanted in zip(found, bundled, expected(a, b, integers(4, 3), 2), strict=True):
        assert (ours.numpy() == wanted).all() and (built == wanted).all()
    assert list(fast.layers) == ["mix"] and fast.report().endswith(" 0 left to PyTorch")
    assert sum(len(variant.programs) for variant in fast._variants) == 2

    hlprims.torch.register("tests::mix")(lambda a, b, w, shift: (a, b))
    assert (
        "its registered function gives" in hlprims.torch.optimize(Mixer().eval(), example).report()
    )


def test_what_cannot_be_registered():
    with pytest.raises(ValueError, match="no operator 'aten::pixel_shufle'"):
        hlprims.torch.register("aten::pixel_shufle")
    with pytest.raises(TypeError, match=r"must take the arguments of aten::pixel_shuffle\(Tensor"):
        hlprims.torch.register(torch.ops.aten.pixel_shuffle)(lambda x: x)
    with pytest.raises(ValueError, match="overwrites an argument"):
        hlprims.torch.register("relu_")


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.MaxPool1d(2)

    def forward(self, x):
        return self.pool(self.pool(x).cummax(2)[0].repeat_interleave(2, 2))


def test_each_call_of_a_module_has_a_name_and_a_schedule_of_its_own():
    model, x = Twice().eval(), torch.from_numpy(integers(2, 4, 8))
    knobs = hp.schedules.PoolSchedule(1)
    fast = pickle.loads(
        pickle.dumps(hlprims.torch.optimize(model, (x,), schedules={"pool#2": knobs}))
    )
    assert torch.equal(fast(x), model(x))
    schedules = {name: layer.schedule for name, layer in fast.layers.items() if "pool" in name}
    assert schedules == {"pool": None, "pool#2": knobs} and " given " in fast.report()
    with pytest.raises(ValueError, match="no layer 'pol'; did you mean 'pool'"):
        hlprims.torch.optimize(model, (x,), schedules={"pol": knobs})
