"""Bundles: building one, and calling it from C and from Python."""

import json
import os
import pickle
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import run, tool
from support import BEST, BEST_FLOAT32, X86, integers, nans, python

import hlprims as hp
from hlprims.bundles import building, folder, manifest, spec
from hlprims.cli import main
from hlprims.engine.registry import PRIMITIVES
from hlprims.runtime import cpu

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the example is for x86")

TESTS = Path(__file__).parents[1]
EXAMPLE = TESTS.parent / "examples/c"
SPEC = (EXAMPLE / "kernels.toml").read_text()
W, B = integers(40, 12, 3, 3, seed=1), integers(40, seed=2)
RIGHT = "20x20: 16000 of 16000 right\n1x1: 40 of 40 right\n7x45: 12600 of 12600 right\n"


def image(batch, height, width):
    return integers(batch, height, width, 12).transpose(0, 3, 1, 2)


def edge(x):
    conv = PRIMITIVES["conv"]
    text = f"mb{len(x)}ic12oc40ih{x.shape[2]}iw{x.shape[3]}kh3ph1"
    problem = conv.problem(text, bias=True, post=["relu"])
    return conv.reference(problem, {"x": x, "w": W, "bias": B})[0]


def contents(root):
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def mynet(tmp_path_factory):
    """The example's bundle, which every test uses from somewhere else than it was built."""
    root = tmp_path_factory.mktemp("bundle")
    assert main(["build", str(EXAMPLE / "kernels.toml"), "-o", str(root / "first/place")]) == 0
    return (root / "first/place").rename(root / "moved é")


@pytest.fixture(scope="module")
def plans():
    x, w, residual = integers(2, 8, 5), integers(8, 8, 1, seed=1), integers(2, 8, 5, seed=2)
    post = [hp.post.add(residual), hp.post.custom(lambda v: v * 2), hp.post.sum()]
    tile = hp.schedules.ConvSchedule(2, 1)
    return {
        "mix": hp.plan(hp.conv, x, hp.constant(w), post=post, schedule=tile),
        "turn": hp.plan(hp.reorder, x, "blocked8"),
    }


@pytest.fixture(scope="module")
def other(plans, tmp_path_factory):
    return hp.build(plans, tmp_path_factory.mktemp("plans") / "other", targets=[BEST])


@pytest.fixture(scope="module")
def programs(mynet, tmp_path_factory):
    build = tmp_path_factory.mktemp("example")
    run(tool("cmake"), "-S", EXAMPLE, "-B", build, f"-DCMAKE_PREFIX_PATH={mynet}")
    run(tool("cmake"), "--build", build)
    return build


@pytest.mark.parametrize("name", ["edges", "edges_static"])
def test_the_example(programs, name):
    assert run(programs / name) == f"target {BEST_FLOAT32}\n{RIGHT}"
    assert run(programs / name, HLPRIMS_MAX_ISA="SSE41") == f"target sse41\n{RIGHT}"


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ("Nehalem", "sse41"),
        ("Haswell", "avx2"),
        *((f"Haswell,-{feature}", "sse41") for feature in ("xsave", "movbe", "abm", "popcnt")),
    ],
)
def test_the_example_on_older_cpus(programs, model, target):
    assert (
        run(tool("qemu-x86_64"), "-cpu", model, programs / "edges") == f"target {target}\n{RIGHT}"
    )


def test_a_bundle_named_math_does_not_hide_the_systems_header(plans, tmp_path):
    bundle = hp.build({"turn": plans["turn"]}, tmp_path / "math", targets=[BEST])
    source = tmp_path / "main.c"
    source.write_text("#include <math.h>\nint main(void) { return !math_turn || isnan(1.0); }")
    run("cc", "-Werror", "-Wno-address", "-fsyntax-only", f"-I{bundle}/include", source)


def test_a_cpu_without_sse41_gets_an_error_code(programs):
    command = [tool("qemu-x86_64"), "-cpu", "core2duo", programs / "edges"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "error 2: edge: this bundle needs sse41, which this CPU lacks" in done.stderr


def test_two_static_bundles_in_one_program_and_their_errors(mynet, other, tmp_path):
    shutil.copytree(mynet, tmp_path / "mynet")
    path = f"{tmp_path}/mynet/lib/pkgconfig:{other}/lib/pkgconfig"
    options = ["--static", "--cflags", "--libs", "mynet", "other"]
    flags = run(tool("pkg-config"), *options, PKG_CONFIG_PATH=path).split()
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-static"]
    run("cc", *strict, TESTS / "data/two_bundles.c", *flags, "-o", tmp_path / "two")
    assert run(tmp_path / "two").splitlines() == [
        "1 edge: iw must be from 1 to 53687091, not 0",
        "1 edge: x is too large at these sizes",
        "1 edge: bias is null",
        "1 edge: y overlaps x; give it memory of its own",
        "1 edge: w was not packed for this kernel, CPU, size and address; pack it again",
        "1 the number of threads must be from 1 to 1024, not 0",
        "threads 3 and 2, y 13, mix 19",
    ]


def test_a_library_needs_and_shows_nothing_else(mynet):
    symbols = run("nm", "--defined-only", "--extern-only", "-j", mynet / "lib/libmynet.a").split()
    assert "mynet_edge" in symbols and all(name.startswith("mynet_") for name in symbols)
    needed = run("objdump", "-p", mynet / "lib/libmynet.so").split("NEEDED")[1:]
    system = ("libc.", "libm.", "libpthread.", "ld-linux")
    assert needed and all(line.strip().startswith(system) for line in needed)


@pytest.mark.parametrize("isa", [isa for isa in X86 if isa in cpu.usable_isas()])
def test_python_calls_any_size(mynet, isa):
    kernel = hp.load(mynet).edge
    for shape in [(2, 20, 20), (1, 1, 1), (3, 2, 67), (0, 4, 4)]:
        x = image(*shape)
        assert_array_equal(kernel(x, W, B, isa=isa), edge(x))
    x = np.ascontiguousarray(image(1, 5, 6))
    assert_array_equal(kernel(x, W, B, isa=isa, out=nans(1, 40, 5, 6)), edge(x))


def test_python_needs_no_halide_compiler_or_cache_and_shares_its_pool(mynet, tmp_path):
    code = f"""
    import os, sys
    sys.modules["halide"] = None
    x, w, b = np.ones((4, 12, 64, 64), "f"), np.ones((40, 12, 3, 3), "f"), np.ones(40, "f")
    hp.set_num_threads(5)
    assert hp.load({str(mynet)!r}).edge(x, w, b).max() == 109
    hp.set_num_threads(1)
    names = [open(f"/proc/self/task/{{t}}/comm").read() for t in os.listdir("/proc/self/task")]
    assert "hlprims\\n" not in names
    """
    python(code, PATH="", HLPRIMS_CACHE_DIR=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_a_plan_of_a_bundled_kernel(mynet, monkeypatch):
    layer = hp.plan(hp.load(mynet)["edge"], image(1, 9, 9), hp.constant(W), hp.constant(B))
    x = image(2, 3, 11)
    assert_array_equal(layer(x), edge(x))
    monkeypatch.setenv("HLPRIMS_MAX_ISA", "sse41")
    again = pickle.loads(pickle.dumps(layer))
    assert "target:    sse41" in str(again) and "in the bundle mynet" in str(again)
    assert_array_equal(again(x), edge(x))
    monkeypatch.setenv("HLPRIMS_MAX_ISA", "generic")
    with pytest.raises(RuntimeError, match="needs sse41"):
        hp.load(mynet)


def test_packed_weights_may_be_smaller_than_those_given(tmp_path):
    a, b = integers(3, 64), integers(64, 64, seed=1)
    plan = hp.plan(hp.gemm, a, hp.constant(b), precision="int16")
    kernel = hp.load(hp.build([plan], tmp_path / "narrow", targets=[BEST])).gemm0
    assert_array_equal(hp.plan(kernel, a, hp.constant(b))(a), plan(a))


def test_python_checks_its_arguments(mynet):
    net, x = hp.load(mynet), image(1, 4, 4)
    shared = nans(1, 40, 4, 4)
    for call, error, message in [
        (lambda: net.edge(x, W), TypeError, r"edge takes 3 arrays \(x, w, bias\), not 2"),
        (lambda: net.edge(x.astype(float), W, B), TypeError, "x is float64"),
        (lambda: net.edge(x[:, :5], W, B), ValueError, "x has shape"),
        (lambda: net.edge(x[:, :, :0], W, B), ValueError, "ih must be from 1"),
        (lambda: net.edge(x, W, B, out=nans(1, 40, 4, 5)), ValueError, "out has shape"),
        (lambda: net.edge(shared[:, :12], W, B, out=shared), ValueError, "out overlaps x"),
        (lambda: hp.plan(net.edge, x, hp.constant(W[1:]), B), ValueError, "w must have shape"),
        (lambda: hp.plan(net.edge, x, W, B, stride=2), TypeError, "stride was settled"),
        (lambda: net.egde, AttributeError, "did you mean 'edge'"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert np.isnan(shared).all()


def test_a_bundle_from_plans(plans, other):
    net, w = hp.load(other), integers(8, 8, 1, seed=1)
    x, residual = integers(3, 8, 5, seed=4), integers(3, 8, 5, seed=5)
    assert list(net) == ["mix", "turn"]
    for operand in (residual, residual[:1]):
        assert_array_equal(net.mix(x, w, operand, out=-x), 2 * (w[..., 0] @ x + operand) - x)
    assert_array_equal(net.turn(x).data, plans["turn"](x).data)
    assert "pixels=2, vectors=1" in str(hp.plan(net.mix, x, w, residual))
    with pytest.raises(ValueError, match="does not broadcast"):
        net.mix(x, w, residual[:2], out=-x)
    with pytest.raises(ValueError, match="built for one size"):
        hp.plan(net.turn, x, dynamic=True)
    with pytest.raises(TypeError, match=r"kernel 0: it must be what hp\.plan made"):
        hp.build([hp.conv], other)


def test_a_damaged_or_newer_bundle_is_refused(mynet, tmp_path):
    copy = shutil.copytree(mynet, tmp_path / "copy")
    text, library = (copy / "manifest.json").read_text(), (copy / "lib/libmynet.so").read_bytes()
    (copy / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list(hp.load(copy)) == ["edge"]
    for path, content, message in [
        ("lib/libmynet.so", library[:5000], "damaged .lib/libmynet.so is not the library"),
        ("manifest.json", text[:200].encode(), "damaged"),
        ("manifest.json", b"[]", "damaged"),
        ("manifest.json", text.replace(" 40,", " 48,").encode(), "it has been changed"),
        ("manifest.json", text.replace('"format": 1', '"format": 4').encode(), "format 4.*upgrade"),
    ]:
        (copy / path).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            hp.load(copy)
    with pytest.raises(FileNotFoundError, match="is not a bundle"):
        hp.load(tmp_path)


def test_the_first_format_is_still_read_and_written(mynet):
    (kernel,) = manifest.read(TESTS / "data/format1").kernels
    x, w, bias, y = (problem := kernel.problem.resized({"mb": 3, "iw": 7})).inputs + problem.outputs
    assert (x.shape, x.layout, w.shape) == ((3, 12, 20, 7), "channels_last", (40, 12, 3, 3))
    assert (bias.dtype, y.shape) == ("float32", (3, 40, 20, 7))
    stored, fresh = (
        json.loads((root / "manifest.json").read_text())["kernels"][0]
        for root in (TESTS / "data/format1", mynet)
    )
    assert all(fresh[key] == stored[key] for key in ("sizes", "inputs", "outputs"))


def test_building_again_replaces_only_the_bundle(mynet, plans, tmp_path):
    copy = shutil.copytree(mynet, tmp_path / "copy")
    loaded = hp.load(copy)
    (copy / "lib/libmine.so").write_text("mine")
    (copy / "manifest.json").write_text((copy / "manifest.json").read_text()[:100])
    hp.build([plans["turn"]], copy, name="mynet", targets=[BEST])
    assert set(map(str, contents(copy))) == {
        "lib/libmine.so",
        *folder.paths("mynet").of_kind(False),
    }
    assert list(hp.load(copy)) == ["reorder0"]
    assert_array_equal(loaded.edge(image(1, 3, 3), W, B), edge(image(1, 3, 3)))


def test_a_bundle_of_another_name_is_left_alone(other, plans, tmp_path):
    copy = shutil.copytree(other, tmp_path / "copy")
    with pytest.raises(FileExistsError, match="holds the bundle 'other'"):
        hp.build(plans, copy, name="second", targets=[BEST])
    with pytest.raises(FileExistsError, match="holds the bundle 'other'"):
        folder.publish(copy, "second", {"manifest.json": b"from a build that began earlier"})
    assert contents(copy) == contents(other)


@pytest.mark.parametrize("path", ["manifest.json", "include/mynet.h", "lib"])
def test_a_file_in_the_way_is_left_alone(tmp_path, path):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("{}")
    assert main(["build", str(EXAMPLE / "kernels.toml"), "-o", str(tmp_path)]) == 2
    assert contents(tmp_path) == {Path(path): b"{}"}


def test_an_interruption_at_any_rename_leaves_the_earlier_bundle(mynet, tmp_path, monkeypatch):
    copy = shutil.copytree(mynet, tmp_path / "copy")
    files, rename = dict.fromkeys(folder.paths("mynet").of_kind(False), b"new"), os.replace
    for moment in range(2 * len(files)):
        calls = iter(range(100))

        def interrupted(source, target):
            rename(source, target)
            if next(calls) == moment:  # noqa: B023
                raise KeyboardInterrupt

        monkeypatch.setattr(os, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            folder.publish(copy, "mynet", files)
        assert contents(copy) == contents(mynet)


def test_a_failed_build_leaves_the_earlier_bundle(mynet, plans, tmp_path, monkeypatch):
    copy = shutil.copytree(mynet, tmp_path / "copy")
    for compiler, message in [("false", "could not build"), ("no-such-cc", "needs a C compiler")]:
        monkeypatch.setenv("CC", compiler)
        with pytest.raises(RuntimeError, match=message):
            hp.build([plans["turn"]], copy, name="mynet", targets=[BEST])
    assert contents(copy) == contents(mynet)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layout =", "layot =", "kernel 'edge': a key of conv must be .* did you mean 'layout'"),
        ('"conv"', '"cnov"', "kernel 'edge': op must be .* did you mean 'conv'"),
        ("op =", "opp =", "kernel 'edge': op is missing; did you mean 'op' for 'opp'"),
        ("oc40", "oz40", "kernel 'edge': conv problem .* unknown key 'oz'"),
        ('"relu"', '"rleu"', "kernel 'edge': .* did you mean 'relu'"),
        ('"direct"', '"drect"', "kernel 'edge': .* did you mean 'direct'"),
        ('"iw"', '"ow"', "kernel 'edge': a dynamic size must be one of 'mb', 'ih', 'iw'"),
        ('["relu"]', '"relu"', "post must be a list, not a string"),
        ('["relu"]', "[1]", r"post\[0\] must be a string, not an int"),
        ('"mynet"', "7", "name must be a string.*, not an int"),
        ("true", '"no"', "bias must be true or false"),
        ('"edge"', '"a(); b"', "must be a C identifier"),
        ('"edge"', '"int"', "is a keyword"),
        ('"edge"', '"error"', "already has a mynet_error"),
        ('"mynet"', '"../up"', "the bundle's name must be a C identifier"),
        ('# targets = ["sse41"', 'targets = ["sse4.1"] #', "did you mean 'sse41'"),
        ("[[kernel]]", "[[kernels]]", "did you mean 'kernel'"),
        ("[[kernel]]", "[[kernel]", r"line 4"),
        ("[[kernel]]", SPEC[SPEC.index("[[") :] + "[[kernel]]", "two kernels are named 'edge'"),
    ],
)
def test_mistakes_in_a_description(tmp_path, old, new, message):
    (tmp_path / "k.toml").write_text(SPEC.replace(old, new), "utf-8-sig", newline="\r\n")
    with pytest.raises((TypeError, ValueError), match=message):
        next(building.of_kernels(spec.read(tmp_path / "k.toml")).write(tmp_path / "out"))
    assert not (tmp_path / "out").exists()
