"""Hugging Face's decoders with their caches, against eager PyTorch."""

import copy

import pytest

REASON = "{} is not installed; see `make test-torch`"
torch, transformers = (
    pytest.importorskip(name, reason=REASON.format(name)) for name in ("torch", "transformers")
)

from torch_models import held  # noqa: E402

from hlprims.torch import inference, optimize  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:`past_key_values`")]

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32}
OPTIONS = {"gpt2": {}, "llama": GROUPED, "mistral": GROUPED | {"sliding_window": 8}}


def decoder(name):
    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **SIZES, **OPTIONS[name], **tokens)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def contents(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


def generated(model, ids):
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    result = model.generate(
        ids, attention_mask=mask, max_new_tokens=7, return_dict_in_generate=True, output_logits=True
    )
    return result.sequences, result.logits, contents(result.past_key_values)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@torch.no_grad()
def test_a_cache_grows_in_place_with_no_plan_for_each_step(name):
    model, ids = decoder(name), torch.randint(64, (1, 16))
    ours, theirs = (transformers.DynamicCache(config=model.config) for _ in range(2))
    fast = optimize(model, (ids[:, :3],), {"past_key_values": ours})
    assert ours.get_seq_length() == 0
    for start, end in zip([0, *range(3, 16)], range(3, 17), strict=True):
        found = fast(ids[:, :end].clone()[:, start:], past_key_values=ours)
        expected = model(ids[:, start:end], past_key_values=theirs)
        assert found.past_key_values is ours
        torch.testing.assert_close(found.logits, expected.logits)
        torch.testing.assert_close(contents(ours), contents(theirs))
    # The prompt and the steps. A window also has the step that fills it, and those after.
    assert len(held(fast)[0]) <= {"gpt2": 2, "mistral": 5}[name]


@torch.no_grad()
def test_generate_copies_the_cache_once_a_step():
    model, ids = decoder("llama"), torch.randint(1, 64, (2, 5))
    fast = optimize(model, (ids,), dynamic=True)
    cache, expected = fast(ids).past_key_values, model(ids).past_key_values
    torch.testing.assert_close(contents(cache), contents(expected))
    torch.testing.assert_close(generated(fast, ids), generated(model, ids))
    before, ids = held(fast), torch.randint(1, 64, (3, 11))
    torch.testing.assert_close(generated(fast, ids), generated(model, ids))
    assert held(fast) == before

    cache, mask = fast(ids).past_key_values, torch.ones(3, 12, dtype=torch.int64)
    report = fast.report(ids[:, :1], past_key_values=cache, attention_mask=mask)
    results = [row.split()[2] for row in report.splitlines() if row.split()[1] == "copy"]
    assert [shape for shape in results if shape.endswith(("x11x8", "x12x8"))] == ["3x2x11x8"] * 4
    assert report.endswith(" 0 left to PyTorch")


@torch.no_grad()
def test_the_back_end_generates(monkeypatch):
    # Dynamo takes sizes that are equal at first, such as a batch and the heads, to stay so.
    model, ids = decoder("llama"), torch.randint(1, 64, (3, 5))
    fast = copy.deepcopy(model)
    torch.compiler.reset()
    fast.forward = torch.compile(fast.forward, backend="hlprims", dynamic=True, fullgraph=True)
    torch.testing.assert_close(generated(fast, ids), generated(model, ids))
    monkeypatch.setattr(inference, "Program", None)
    ids = torch.randint(1, 64, (5, 11))
    torch.testing.assert_close(generated(fast, ids), generated(model, ids))
