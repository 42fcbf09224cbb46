"""PyTorch's own samples of each operator that we map, through the bridge."""

import os
import random
import warnings

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-outside`")

from torch_models import Net, places  # noqa: E402

from hlprims.torch import optimize, partition  # noqa: E402
from hlprims.torch.aten import OPERATORS  # noqa: E402

pytestmark = pytest.mark.outside

SAMPLES = int(os.environ.get("SAMPLES", "3"))
"""How many of each operator's must be mapped, since each compiles. `SAMPLES=1000` runs them all."""
ALSO = ("interpolate", "upsample_bilinear", "upsample_nearest", "__getitem__")
"""PyTorch's names for functions that come down to operators of other names."""
USUAL = {"softplus": torch.nn.functional.softplus, "to": lambda x: x.to(torch.bfloat16)}
"""The form that we map, where PyTorch's samples have only other arguments."""


@pytest.fixture(scope="module")
def infos():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def samples_of(name, infos):
    for info in infos:
        if info.name.rpartition(".")[2] == name and info.name.split(".")[0] in (name, "nn"):
            known = {torch.float32, torch.bool} & info.supported_dtypes("cpu")
            dtype = torch.float32 if torch.float32 in known else torch.bool
            for sample in info.sample_inputs("cpu", dtype) if known else ():
                leaves = torch.utils._pytree.tree_leaves(sample.input)
                if all(
                    t.numel() for t in leaves if isinstance(t, torch.Tensor)
                ) and not sample.kwargs.get("dropout_p"):
                    yield info.op, sample
                    if name in USUAL:
                        yield USUAL[name], type(sample)(sample.input)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*sorted(OPERATORS), *ALSO])
def test_samples(name, infos, monkeypatch):
    monkeypatch.setattr(partition, "LAYERS", set(OPERATORS))  # Map even an operation on its own.
    torch.manual_seed(0)
    samples, mapped = list(samples_of(name, infos)), 0
    if not samples:
        pytest.skip("PyTorch has no samples under this name; other operators reach it")
    random.Random(name).shuffle(samples)
    for function, sample in samples:

        def forward(_, x, function=function, sample=sample):
            y = function(x, *sample.args, **sample.kwargs)
            y = y[0] if name.startswith("native_") else y  # A norm's statistics are not mapped.
            # A view is mapped only where a kernel reads it.
            return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, y)

        model = Net(forward)
        fast = optimize(model, (sample.input,))
        torch.testing.assert_close(
            fast(sample.input),
            model(sample.input),
            rtol=1e-4,
            atol=2e-3 if "conv" in name else 1e-4,
            equal_nan=True,
            msg=lambda text, sample=sample: f"{text}\n{sample.summary()}",
        )
        mapped += {place for _, place in places(fast)} == {"hlprims"}
        if mapped == SAMPLES:
            break
    assert mapped, f"all {len(samples)} samples were left to PyTorch, as in\n{fast.report()}"
