"""Branches, loops, and sizes that depend on data."""

import functools

import numpy as np
import pytest
from fences import fence_blocks
from onnx_models import agree, checked_in_one_plan, normal, parsed

import hlprims.onnx

NUMBERS = {"nought": 0.0, "zero": np.int64(0), "one": np.int64(1), "first": [0], "yes": True}


@pytest.fixture(autouse=True)
def fenced(monkeypatch):
    fence_blocks(monkeypatch)


checked_on = functools.partial(checked_in_one_plan, **NUMBERS)


def test_non_zero_gives_any_count():
    body = """positive = Greater(x, nought)  places = NonZero(positive)  rows = Transpose(places)
        picked = GatherND(x, rows)  y = Exp(picked)"""
    samples = [normal(3, 4), -abs(normal(2, 2)), abs(normal(40, 50)), normal(1, 1), normal(5, 7)]
    checked_on("(float[A, B] x) => (int64[] places, float[] y)", body, [{"x": x} for x in samples])


def test_a_branch_on_data_whose_cases_differ_in_size():
    body = """total = ReduceSum<keepdims = 0>(x)  up = Greater(total, nought)
        z = If(up) <then_branch = a () => (float[] t) { t = Concat<axis = 0>(x, x) },
                    else_branch = b () => (float[] e) { e = MatMul(x, w) }>
        y = Add(z, z)"""
    samples = [{"x": sign * abs(normal(n, 4))} for n in (3, 1, 90) for sign in (1, -1)]
    checked_on("(float[N, 4] x) => (float[] y)", body, samples, w=normal(4, 6))


def test_a_case_that_does_not_fit_fails_only_when_it_is_taken():
    body = """total = ReduceSum<keepdims = 0>(x)  up = Greater(total, nought)
        y = If(up) <then_branch = a () => (float[] t) { t = Add(x, w) },
                    else_branch = b () => (float[] e) { e = Relu(x) }>"""
    model = parsed("(float[3] x) => (float[] y)", body, w=normal(4), **NUMBERS)
    compiled = hlprims.onnx.compile(model)
    assert compiled.run({"x": np.float32([-4, 1, 2])})[0].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="do not broadcast"):
        compiled.run({"x": np.float32([4, 1, 2])})


def test_a_counted_loop_reads_a_row_in_each_iteration():
    body = """h = Shape(x)  n = Gather(h, zero)
        y, every = Loop(n, , start) <
        body = b (int64 i, bool go, float[] sum) => (bool on, float[] new, float[] item) {
            on = Identity(go)  row = Gather(x, i)  new = Add(sum, row)  item = Tanh(new) }>"""
    samples = [{"x": normal(n, 4)} for n in (3, 1, 200)]
    checked_on("(float[N, 4] x) => (float[] y, float[] every)", body, samples, start=normal(4))


def test_a_loop_that_ends_by_its_data_and_grows_its_state():
    body = """y, every = Loop(most, yes, x) <
        body = b (int64 i, bool go, float[] old) => (bool on, float[] new, float top) {
            top = ReduceMax<keepdims = 0>(old)  more = Add(top, step)
            last = Unsqueeze(more, first)
            new = Concat<axis = 0>(old, last)  on = Less(more, limit) }>"""
    samples = [
        {"x": np.float32([0, -1, 2]), "limit": np.array(limit, np.float32), "most": np.array(most)}
        for limit, most in [(5, 100), (900, 2**63 - 1), (900, 7), (0, 5)]
    ]
    signature = "(float[N] x, float limit, int64 most) => (float[] y, float[] every)"
    checked_on(signature, body, samples, step=1.0)


def test_nested_loops_that_swap_their_states():
    inner = """Loop(i, , p, q) <
        body = c (int64 k, bool more, float[] u, float[] v) => (bool yet, float[] s, float[] t) {
        yet = Identity(more)  s = Add(u, v)  t = Identity(u) }>"""
    body = f"""a, b = Loop(count, , x, x) <
        body = d (int64 i, bool go, float[] p, float[] q) => (bool on, float[] r, float[] z) {{
        on = Identity(go)  z, r = {inner} }}>"""
    samples = [{"x": np.float32([1, 2]), "count": np.array(count)} for count in (5, 0, 1, 4)]
    checked_on("(float[2] x, int64 count) => (float[] a, float[] b)", body, samples)


def test_an_index_that_leaves_its_array_in_a_loop():
    body = """y = Loop(count) <body = b (int64 i, bool go) => (bool on, float row) {
        on = Identity(go)  row = Gather(x, i) }>"""
    compiled = hlprims.onnx.compile(parsed("(float[3] x, int64 count) => (float[] y)", body))
    assert compiled.run({"x": np.float32([4, 5, 6]), "count": np.array(2)})[0].tolist() == [4, 5]
    with pytest.raises(ValueError, match="out of range"):
        compiled.run({"x": np.float32([4, 5, 6]), "count": np.array(4)})


@pytest.mark.parametrize(("layer", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_of_any_length(layer, gates):
    weights = {"w": normal(2, gates * 8, 4) / 2, "r": normal(2, gates * 8, 8) / 3}
    body = f'y, h = {layer}<hidden_size = 8, direction = "bidirectional">(x, w, r)'
    samples = [
        {"x": normal(steps, batch, 4)} for steps, batch in [(5, 2), (1, 1), (4200, 1), (7, 3)]
    ]
    checked_on("(float[T, B, 4] x) => (float[] y, float[] h)", body, samples, **weights)


def loop(outputs, inputs, body, results="float[] new"):
    head = f"b (int64 i, bool go, float[] old) => (bool on, {results})"
    return f"{outputs} = Loop({inputs}) <body = {head} {{ {body} }}>"


GOES_ON = "on = Identity(go)"
UNUSUAL = {
    "joined to what it tells the size of": """a = Relu(x)  n = NonZero(a)  i = Squeeze(n, first)
        g = Gather(x, i)  y = Concat<axis = 0>(g, a)""",
    "joined to a loop's result": "a = Relu(x) "
    + loop("l", "four, yes, a", f"{GOES_ON}  new = Concat<axis = 0>(old, old)")
    + " y = Concat<axis = 0>(a, l)",
    "a mean of what may be nothing": """a = Relu(x)  n = NonZero(a)  g = Gather(x, n)
        e = Exp(g)  y = ReduceMean(e)""",
    "a stack of a known length": loop(
        "l, s",
        "four, yes, x",
        "new = Add(old, old)  row = Neg(new)  on = Less(i, four)",
        "float[] new, float[] row",
    )
    + " y = Add(s, table)",
    "an index that starts below 0": loop(
        "y", "four, , x", f"{GOES_ON}  k = Sub(i, one)  g = Gather(x, k)  new = Add(old, g)"
    ),
    "a sum that starts empty": loop(
        "y",
        "four, , x",
        f"{GOES_ON}  k = Unsqueeze(i, first)  s = Slice(x, first, k)  t = ReduceSum(s)"
        "  new = Add(old, t)",
    ),
    "only the body's condition": loop("y", "four, , x", "on = Less(i, one)  new = Add(old, old)"),
    "a case that would bind a size": """top = ReduceMax<keepdims = 0>(x)  is = Greater(top, large)
        y = If(is) <then_branch = a () => (float[] t) {
            n = NonZero(x)  g = Gather(x, n)  u = Add(x, wide)  t = Add(g, u) },
        else_branch = b () => (float[] e) { e = Relu(x) }>""",
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_control(name):
    constants = {"four": np.int64(4), "table": normal(4, 4), "wide": normal(5), "large": 99.0}
    model = parsed("(float[N] x) => (float[] y)", UNUSUAL[name], **NUMBERS, **constants)
    compiled = hlprims.onnx.compile(model)
    for x in ([1, -2, 3, 4], [-1, -2, -3, -4], [5, 6, 7, 8]):
        (found,) = compiled.run({"x": np.float32(x)})
        if "mean" in name and max(x) < 0:
            assert np.isnan(found)  # ONNX leaves it undefined.
        else:
            agree(compiled, model, x=np.float32(x))


def test_a_mask_may_select_nothing():
    body = """c = Gather<axis = 1>(x, zero)  keep = Greater(c, nought)  n = NonZero(keep)
        rows = Transpose(n)  g = GatherND(x, rows)  y = Add(g, g)  total = ReduceSum(g, first)"""
    model = parsed("(float[N, 4] x) => (float[] y, float[] total)", body, **NUMBERS)
    compiled = hlprims.onnx.compile(model)
    for x in normal(6, 4), -abs(normal(6, 4)), normal(0, 4):
        agree(compiled, model, x=x)


def test_a_branch_keeps_an_index_in_range():
    body = loop(
        "y",
        "count, , x",
        f"""{GOES_ON}  n = Size(x)  inside = Less(i, n)  new = If(inside) <
        then_branch = a () => (float[] t) {{ g = Gather(x, i)  t = Add(old, g) }},
        else_branch = b () => (float[] e) {{ e = Identity(old) }}>""",
    )
    samples = [{"x": np.float32([1, 2, 4]), "count": np.array(count)} for count in (2, 9)]
    checked_on("(float[N] x, int64 count) => (float[] y)", body, samples)


def test_branches_of_two_ranks_have_a_plan_each():
    body = """n = NonZero(x)  count = Size(n)  is = Equal(count, one)  y = If(is) <
        then_branch = a () => (int64[] t) { t = Squeeze(n, last) },
        else_branch = b () => (int64[] e) { e = Identity(n) }>"""
    model = parsed("(float[3] x) => (int64[] y)", body, last=[1], **NUMBERS)
    compiled = hlprims.onnx.compile(model)
    for x in ([1, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1]):
        agree(compiled, model, x=np.float32(x))


def test_compress():
    body = "y = Compress<axis = 1>(x, keep)  z = Compress(x, keep)"
    masks = [1, 0, 1], [0, 0], [1, 1, 0, 1], [0, 1, 0, 0, 1, 1]
    samples = [{"x": normal(2, 4), "keep": np.array(mask, bool)} for mask in masks]
    model = parsed("(float[2, 4] x, bool[K] keep) => (float[] y, float[] z)", body)
    compiled = hlprims.onnx.compile(model)
    for inputs in samples:
        agree(compiled, model, **inputs)


def test_a_cache_grows_along_an_inner_axis():
    step = f"""{GOES_ON}  top = ReduceMax<axes = [1]>(old)  more = Add(top, top)
        new = Concat<axis = 1>(old, more)"""
    samples = [{"x": normal(batch, 2, 4), "count": np.array(n)} for batch, n in [(3, 40), (1, 0)]]
    checked_on(
        "(float[B, T, 4] x, int64 count) => (float[] y)", loop("y", "count, , x", step), samples
    )


def test_an_angle_that_a_branch_gives_in_bfloat16():
    body = """total = ReduceSum<keepdims = 0>(x)  flag = Greater(total, nought)
        angle = If(flag) <then_branch = t () => (bfloat16[8] a) { a = Cast<to = 16>(x) },
            else_branch = e () => (bfloat16[8] b) { n = Neg(x)  b = Cast<to = 16>(n) }>
        wide = Cast<to = 1>(angle)  y = Sin(wide)"""
    model = parsed("(float[8] x) => (float[8] y)", body, nought=0.0)
    compiled, x = hlprims.onnx.compile(model, dtype="bfloat16"), np.arange(8, dtype=np.float32)
    for sign in (1, -1):
        np.testing.assert_allclose(*compiled.run({"x": sign * x}), np.sin(x), atol=1e-6)
