"""A model is planned once, and then runs at any size."""

import pickle

import numpy as np
import pytest
from fences import fence_blocks
from onnx_models import agree, classifier, normal, parsed, primitives, segmenter

import hlprims.onnx
from hlprims.engine import kernels
from hlprims.onnx.source import OnnxSource


@pytest.fixture(autouse=True)
def fenced(monkeypatch):
    fence_blocks(monkeypatch)


def planned_once(model, monkeypatch, **options):
    """Compile, and then forbid any translation or further kernel."""
    compiled = hlprims.onnx.compile(model, **options)
    monkeypatch.setattr(OnnxSource, "translate", None)
    monkeypatch.setattr(kernels, "load", None)
    return compiled


def feed(model, **sizes):
    return {
        each.name: normal(*(sizes.get(n, n) for n in each.shape), seed=seed)
        for seed, each in enumerate(model.inputs)
    }


CONSTANTS = {"axes": [1], "last": [-1], "zero": np.int64(0), "one": np.int64(1), "w": normal(8, 8)}
BODIES = {
    "a norm over a free axis": (
        "float[A, B] x",
        """m = ReduceMean<axes = [1]>(x)  d = Sub(x, m)  p = Mul(d, d)
        v = ReduceMean<axes = [1]>(p)  eps = Constant<value_float = 0.001>()
        e = Add(v, eps)  s = Sqrt(e)  y = Div(d, s)""",
    ),
    "a size as a number": (
        "float[A, B, 8] x",
        """s = ReduceSum<keepdims = 0>(x, axes)  h = Shape(x)  n = Gather(h, one)
        f = Cast<to = 1>(n)  y = Div(s, f)""",
    ),
    "a stack of products": ("float[A, B, 5, 4] x, float[A, B, 4, 3] z", "y = MatMul(x, z)"),
    "a product into a concatenation": (
        "float[A, B, 8] x",
        "p = MatMul(x, w)  s = Add(p, x)  y = Concat<axis = 1>(s, x)",
    ),
    "a product of slices": (
        "float[A, B, 8] x",
        """j = Concat<axis = 1>(x, x)  t = Transpose<perm = [0, 2, 1]>(j)  h = Shape(x)
        n = Gather(h, axes)  start = Constant<value_ints = [0]>()  k = Slice(t, start, n, last)
        y = MatMul(x, k)""",
    ),
    "every other column": (
        "float[A, B] x",
        """start = Constant<value_ints = [0]>()  end = Constant<value_ints = [9000000000]>()
        two = Constant<value_ints = [2]>()  s = Slice(x, start, end, axes, two)  y = Relu(s)""",
    ),
    "positions": (
        "float[A, B] x",
        """h = Shape(x)  n = Gather(h, one)  r = Range(zero, n, one)  f = Cast<to = 1>(r)
        s = Add(x, f)  c = CumSum(s, one)  y = Trilu(c)""",
    ),
    "the best of each row": (
        "float[A, B] x",
        "i = ArgMax<axis = 1>(x)  y = GatherElements<axis = 1>(x, i)",
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_no_size_needs_another_plan(name, monkeypatch):
    inputs, body = BODIES[name]
    model = parsed(f"({inputs}) => (float[] y)", body, **CONSTANTS)
    compiled = planned_once(model, monkeypatch)
    for a, b in [(2, 5), (1, 1), (3, 64), (1, 37), (5, 1), (2, 130)]:
        agree(compiled, model, **feed(compiled, A=a, B=b))


def test_pictures_of_any_even_size(monkeypatch):
    model = segmenter("N, 3, H, W")
    compiled = planned_once(model, monkeypatch)
    for n, h, w in [(1, 16, 16), (2, 6, 34), (1, 2, 2), (3, 20, 8)]:
        agree(compiled, model, 1e-4, x=normal(n, 3, h, w))


def decoder():
    body = """
        p = MatMul(x, w)  heads = Reshape(p, split)  q = Transpose<perm = [0, 2, 1, 3]>(heads)
        present = Concat<axis = 2>(past, q)  k = Transpose<perm = [0, 1, 3, 2]>(present)
        scores = MatMul(q, k)  bias = Unsqueeze(mask, middle)  masked = Add(scores, bias)
        weights = Softmax(masked)  mixed = MatMul(weights, present)
        turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
        shape = Shape(x)  y = Reshape(turned, shape)"""
    inputs = "float[B, L, 16] x, float[B, 2, P, 8] past, float[B, T] mask"
    constants = {"w": normal(16, 16) / 4, "split": [0, 0, 2, 8], "middle": [1, 2]}
    return parsed(f"({inputs}) => (float[] y, float[] present)", body, **constants)


def test_a_cache_starts_empty_and_is_copied_once(monkeypatch):
    model, past = decoder(), normal(1, 2, 0, 8)
    compiled = planned_once(model, monkeypatch)
    for count in (5, 1, 1, 3, 4, 1):
        inputs = {"x": normal(1, count, 16), "past": past, "mask": normal(1, past.shape[2] + count)}
        agree(compiled, model, **inputs)
        past = compiled.run(inputs)[1]
    copies = [row for row in compiled.report().splitlines() if row.startswith("present")]
    assert len(copies) == 2  # of the old keys and of the new, both straight into the output
    assert primitives(compiled).count("attention") == 1


def test_sizes_that_contradict_each_other_are_named():
    compiled = hlprims.onnx.compile(decoder())
    with pytest.raises(
        ValueError, match=r"axis 2 of 'past', which is 4.*axis 1 of 'mask', which is 9"
    ):
        compiled.run(feed(compiled, B=2, L=3, P=4, T=9))


def test_a_window_with_nothing_to_read_names_the_axis():
    model = parsed("(float[1, 2, H, W] x) => (float[] y)", "y = MaxPool<kernel_shape = [3, 3]>(x)")
    with pytest.raises(ValueError, match=r"window covers 3.*axis 3 of 'x', which is 2$"):
        hlprims.onnx.compile(model).run({"x": normal(1, 2, 5, 2)})


def test_a_size_past_the_limits_is_refused_before_any_allocation():
    model = parsed("(float[A, 1] x, float[B] z) => (float[] y)", "y = Add(x, z)")
    with pytest.raises(ValueError, match="over 2147483647 elements"):
        hlprims.onnx.compile(model).run({"x": normal(1 << 20, 1), "z": normal(1 << 20)})


def test_one_name_for_sizes_that_differ():
    model = parsed("(float[N] x, float[N] z) => (float[] y)", "y = Concat<axis = 0>(x, z)")
    compiled = hlprims.onnx.compile(model)
    for a, b in [(4, 4), (3, 6), (0, 2), (7, 5)]:
        agree(compiled, model, x=normal(a), z=normal(b))


def test_a_range_of_sizes(monkeypatch):
    model = classifier("N, 3, H, W")
    compiled = planned_once(model, monkeypatch, shapes={"x": (range(1, 4), 3, range(4, 17, 4), 5)})
    for n, h in [(1, 4), (3, 16)]:
        agree(compiled, model, x=normal(n, 3, h, 5))
    with pytest.raises(ValueError, match="axis 0 must be 1 to 3"):
        compiled.run({"x": normal(4, 3, 8, 5)})
    with pytest.raises(ValueError, match="axis 2 must be 4 to 16 in steps of 4"):
        compiled.run({"x": normal(1, 3, 6, 5)})


def test_a_size_that_passes_through_a_float():
    body = """h = Shape(x)  f = Cast<to = 1>(h)  r = Sqrt(f)  n = Cast<to = 7>(r)
        y = Slice(x, start, n)"""
    model = parsed("(float[N] x) => (float[] y)", body, start=[0])
    compiled = hlprims.onnx.compile(model)
    for size in (10, 17, 3):
        agree(compiled, model, x=normal(size))


@pytest.mark.parametrize(
    "body",
    [
        "s = Slice(x, axes, far, axes)  y = Softmax(s)",
        "h = Shape(x)  y = Concat<axis = 0>(h, far)",
        "h = Shape(x)  n = Cast<to = 6>(h)  m = Mul(n, large)  y = Div(m, large)",
    ],
)
def test_sizes_at_their_extremes(body):
    constants = {"axes": [1], "far": [2**63 - 1], "large": np.int32(2**30)}
    kind = "float" if "Softmax" in body else "int32" if "Div" in body else "int64"
    model = parsed(f"(float[A, B] x) => ({kind}[] y)", body, **constants)
    compiled = hlprims.onnx.compile(model)
    for shape in (1, 1), (5, 3):
        agree(compiled, model, x=normal(*shape))


def test_either_order_of_bytes():
    compiled = hlprims.onnx.compile(parsed("(float[N] x) => (float[N] y)", "y = Add(x, x)"))
    assert compiled.run({"x": np.ones(3, ">f4")})[0].tolist() == [2, 2, 2]


def test_a_bad_index_names_its_node():
    body = "r = Relu(x)  picked = Gather(r, i)  y = Tanh(picked)"
    model = parsed("(float[N, 2] x, int64[K] i) => (float[K, 2] y)", body)
    compiled = hlprims.onnx.compile(model, {"x": (range(1, 9), None)})
    with pytest.raises(RuntimeError, match="Gather 'picked': 5 is out of range"):
        compiled.run({"x": normal(3, 2), "i": np.array([0, 5])})


def test_a_model_pickles():
    model = classifier("N, 3, 8, 8")
    compiled = pickle.loads(pickle.dumps(hlprims.onnx.compile(model, dtype="float32")))
    agree(compiled, model, x=normal(3, 3, 8, 8))


@pytest.mark.slow
def test_dask_ships_a_model_to_its_processes():
    import dask

    model = classifier("N, 3, 8, 8")
    compiled, batches = hlprims.onnx.compile(model), [{"x": normal(n, 3, 8, 8)} for n in (1, 3)]
    results = dask.compute(*map(dask.delayed(compiled.run), batches), scheduler="processes")
    for found, batch in zip(results, batches, strict=True):
        np.testing.assert_array_equal(found[0], compiled.run(batch)[0])


def test_a_kernel_for_small_maps_takes_large_ones(monkeypatch):
    body = """p = MaxPool<kernel_shape = [1, 1], strides = [16, 16]>(x)
        y = Conv<pads = [1, 1, 1, 1]>(p, w)"""
    model = parsed("(float[1, 32, H, W] x) => (float[] y)", body, w=normal(64, 32, 3, 3))
    compiled = planned_once(model, monkeypatch)
    for h, w in [(1, 1), (200, 300), (1600, 700)]:
        agree(compiled, model, 1e-4, x=normal(1, 32, h, w))


def test_a_table_fixes_a_strided_result_and_not_its_input():
    """So do the positions of Whisper's encoder."""
    body = """c = Conv<strides = [2], pads = [1, 1]>(x, w)  y = Add(c, table)
              p = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(x)  z = Add(p, table)"""
    weights = {"w": normal(4, 4, 3), "table": normal(4, 15)}
    model = parsed("(float[1, 4, T] x) => (float[] y, float[] z)", body, **weights)
    compiled = hlprims.onnx.compile(model)
    for length in (30, 29):
        agree(compiled, model, x=normal(1, 4, length))
