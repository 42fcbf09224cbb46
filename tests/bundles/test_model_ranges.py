"""A model's bundle for a range of sizes, and for sizes that depend on data."""

import itertools
import platform
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import agree, normal, parsed, reference, segmenter
from programs import run, sanitized
from support import BEST

import hlprims as hp
import hlprims.onnx
from hlprims.bundles import regions
from hlprims.cli import main
from hlprims.graph.ir import UnsupportedError
from hlprims.problems import dims

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")


@pytest.fixture
def bundled(tmp_path):
    def build(model, **shapes):
        compiled = hlprims.onnx.compile(model, shapes)
        return hp.load(hp.build(compiled, tmp_path / "net", targets=[BEST]))

    return build


def encoder():
    body = """
        e = Gather(table, ids)  m = Unsqueeze(mask, last)  a = Mul(e, m)  p = MatMul(a, w)
        kept = NonZero(mask)  size = Size(kept)  count = Mod(size, three)
        turned = Loop(count, go, p) <body = step (int64 i, bool on, float[N, L, 16] s)
            => (bool more, float[N, L, 16] t) { more = Identity(on)  t = Sub(e, s) }>
        is_long = Greater(size, three)
        y = If(is_long) <
            then_branch = yes () => (float[N, L, 16] r) { r = Relu(turned) },
            else_branch = no () => (float[N, L, 16] n) { n = Neg(turned) }>"""
    signature = "(int64[N, L] ids, float[N, L] mask) => (float[N, L, 16] y, int64[2, K] kept)"
    weights = {"table": normal(11, 16), "w": normal(16, 16)}
    return parsed(signature, body, **weights, last=[2], three=3, go=True)


def tokens(*shape):
    places = np.arange(np.prod(shape)).reshape(shape)
    return {"ids": places % 11, "mask": np.float32(places % 3)}


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_every_size_from_c_with_no_allocation(sanitizer, tmp_path, monkeypatch):
    flags, prefix = sanitized(sanitizer, tmp_path)
    monkeypatch.setenv("CC", " ".join(["cc", *flags]))
    onnx.save(encoder(), tmp_path / "net.onnx")
    folder, options = tmp_path / "net", ["--shape", "ids=1..3x1..20", "--target", BEST]
    assert main(["compile", str(tmp_path / "net.onnx"), "-o", str(folder), *options]) == 0
    weights = folder / "share/net/weights.bin"
    assert weights.stat().st_size < 2 * (11 + 16) * 16 * 4
    flags += ["-Wall", "-Werror", "-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc"]
    sources = Path(__file__).parents[1] / "c/ranges.c", folder / "lib/libnet.a"
    run("cc", *flags, f"-I{folder}/include", *sources, "-lm", "-o", tmp_path / "ranges")
    done = subprocess.run([*prefix, tmp_path / "ranges", weights], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")
    shapes = itertools.product(range(1, 4), range(1, 21))
    expected = np.concatenate([reference(encoder(), tokens(*s))[0].ravel() for s in shapes])
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected, 0, 1e-4)


def test_inputs_that_share_a_name_share_its_range(bundled):
    net = bundled(encoder(), ids=(range(1, 4), range(1, 21)))
    assert net.inputs[1].shape == (range(1, 4), range(1, 21))
    assert [each.shape for each in net.outputs] == [(None, None, 16), (2, None)]
    for shape in [(1, 1), (3, 20), (1, 7), (2, 1)]:
        agree(net, encoder(), **tokens(*shape))
    with pytest.raises(ValueError, match=r"'ids'.*axis 1 must be 1 to 20"):
        net.run(tokens(1, 21))
    with pytest.raises(ValueError, match="axis 0 of 'mask' is 1, but must equal axis 0 of 'ids'"):
        net.run(tokens(2, 4) | {"mask": normal(1, 4)})


@pytest.mark.slow
def test_sizes_that_the_model_cannot_take(bundled):
    model = segmenter("N, 3, H, W")
    net = bundled(model, x=(1, 3, range(1, 1001), range(1, 1001)))
    for sides in [(2, 2), (2, 30), (18, 2), (64, 38), (4, 1000)]:
        agree(net, model, 1e-4, x=normal(1, 3, *sides))
    with pytest.raises(ValueError, match=r"Concat.*cannot run when axis 3 of 'x' is 7$"):
        net.run({"x": normal(1, 3, 8, 7)})
    with pytest.raises(ValueError, match="axis 2 of 'x' is 1"):
        net.run({"x": normal(1, 3, 1, 8)})


def test_a_size_that_follows_from_two_others(bundled):
    signature = "(float[N, P] past, float[N, L] new, float[N, T] mask) => (float[N, T] y)"
    model = parsed(signature, "all = Concat<axis = 1>(past, new)  y = Mul(all, mask)")
    batch = range(1, 9)
    net = bundled(
        model, past=(batch, range(4096)), new=(batch, range(1, 4097)), mask=(batch, range(1, 8192))
    )
    for n, past, new in itertools.product((1, 8), (0, 1, 4095), (1, 2, 4096)):
        for total in (past + new, 1):
            agree(net, model, past=normal(n, past), new=normal(n, new), mask=normal(n, total))
    with pytest.raises(ValueError, match=r"Mul.*axis 1 of 'new' is 2 and axis 1 of 'mask' is 9"):
        net.run({"past": normal(2, 3), "new": normal(2, 2), "mask": normal(2, 9)})


def test_a_flag_is_a_branch_at_run_time(bundled):
    body = """y = If(flag) <
        then_branch = yes () => (float[M] a) { a = Concat<axis = 0>(x, x) },
        else_branch = no () => (float[M] b) { b = Neg(x) }>"""
    model = parsed("(bool flag, float[N] x) => (float[M] y)", body)
    net = bundled(model, x=(range(2, 50, 3),))
    for flag, count in itertools.product((True, False), (2, 47)):
        agree(net, model, flag=np.array(flag), x=normal(count))


def doubling(count):
    body = f"""last, all = Loop({count}, go, x) <body = step (int64 i, bool on, float[3] a)
        => (bool more, float[3] b, float[3] item) {{
        b = Add(a, a)  top = ReduceMax<keepdims = 0>(b)  more = Less(top, limit)
        item = Neg(b) }}>"""
    signature = "(float[3] x) => (float[3] last, float[K, 3] all)"
    return parsed(signature, body, most=6, go=True, limit=100.0)


@pytest.mark.slow
@pytest.mark.parametrize("count", ["most", ""])
def test_a_loop_tells_how_much_it_wrote(bundled, count):
    net = bundled(doubling(count))
    for top in (90, 10, 0.01):
        agree(net, doubling(count), x=np.float32([0, top, -1]))


def test_data_choose_among_programs(bundled):
    body = "at = NonZero(x)  picked = Cast<to = 1>(at)  y = Add(picked, three)"
    model = parsed("(float[5] x) => (float[1, 3] y)", body, three=normal(3))
    net = bundled(model)
    for x in ([0, 1, 1, 0, 1], [0, 0, 0, 1, 0]):
        agree(net, model, x=np.float32(x))
    with pytest.raises(RuntimeError, match="sizes that follow from these data"):
        net.run({"x": np.float32([1, 1, 0, 0, 0])})


def test_what_has_no_plan_for_a_range_is_refused_by_name(bundled, tmp_path):
    body = """
        s = Shape(x)  f = Cast<to = 1>(s)  r = Sqrt(f)  n = Cast<to = 7>(r)  y = Resize(x, , , n)"""
    model = parsed("(float[1, 1, H, 4] x) => (float[1, 1, P, Q] y)", body)
    with pytest.raises(UnsupportedError, match="another plan for each size of axis 2 of 'x'"):
        bundled(model, x=(1, 1, range(2, 200), 4))
    assert not (tmp_path / "net").exists()


@pytest.mark.parametrize("seed", range(30))
def test_the_search_finds_a_point_just_if_there_is_one(seed, monkeypatch):
    monkeypatch.setattr(regions, "GRID", 8)
    rng, box = np.random.default_rng(seed), {"a": range(12, 0, -1), "b": range(2, 20, 3)}
    rules = [
        lambda a, b, n: a - n,
        lambda a, b, n: n - b,
        lambda a, b, n: a - b,
        lambda a, b, n: b - a,
        lambda a, b, n: -(a % 2),
        lambda a, b, n: a * b - 5 * n,
        lambda a, b, n: b // a - 1,
    ]
    chosen = [[(rules[i], int(n)) for i, n in rng.integers(7, size=(2, 2))] for _ in range(5)]
    a, b = dims.symbol("a", 2, 1, 12), dims.symbol("b", 2, 2, 17)
    found = regions.outside([[rule(a, b, n) for rule, n in each] for each in chosen], box)
    free = [
        {"a": a, "b": b}
        for a, b in itertools.product(*box.values())
        if all(any(rule(a, b, n) < 0 for rule, n in each) for each in chosen)
    ]
    assert found in (free or [None])
