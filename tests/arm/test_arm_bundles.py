"""Bundles that are built here for Arm: whole networks, C programs, and what is refused."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from board import CPUS, CROSS, TESTS, emulator, every_cpu
from onnx_models import normal, parsed, quantized, reference
from programs import run, tool

import hlprims as hp
import hlprims.onnx
import hlprims.runtime
from hlprims.cli import main

pytestmark = pytest.mark.arm

EXAMPLE = TESTS.parent / "examples/c"
X = {"x": normal(1, 3, 24, 24)}


def network():
    body = """
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem, bias)  r = Relu(a)
        b = Conv<pads = [1, 1, 1, 1]>(r, square)  s = Add(b, r)
        d = Conv<pads = [1, 1, 1, 1], group = 32>(s, depthwise)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)  f = Flatten(p)
        y = MatMul(f, head)"""
    weights = {"stem": normal(32, 3, 3, 3), "square": normal(32, 32, 3, 3) / 17}
    weights |= {"depthwise": normal(32, 1, 3, 3), "head": normal(32 * 36, 20), "bias": normal(32)}
    return parsed("(float[1, 3, 24, 24] x) => (float[1, 20] y)", body, **weights)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """As a user builds them: only CC says that they are for Arm."""
    root = tmp_path_factory.mktemp("built")
    onnx.save(network(), root / "float32.onnx")
    onnx.save(quantized(network(), [X], root, "QUInt8", True), root / "int8.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", tool(CROSS))
        for name in ("float32", "int8"):
            assert main(["compile", f"{root}/{name}.onnx", "-o", f"{root}/{name}"]) == 0
        assert main(["build", f"{EXAMPLE}/kernels.toml", "-o", f"{root}/mynet"]) == 0
    return root


def run_networks(root, inputs):
    import numpy as np

    import hlprims as hp

    models = [hp.load(root / name) for name in ("float32", "int8")]
    targets = [repr(model).splitlines()[0].split()[-1] for model in models]
    results = [model.run(inputs)[0] for model in models]
    return targets, results, np.float32(1e-40) * np.float32(2)


@every_cpu
def test_a_network_in_float32_and_in_int8(built, board, cpu):
    targets, (floats, integers), denormal = board.call(cpu, run_networks, built, X)
    assert targets == ["neon", CPUS[cpu]]
    (expected,) = reference(network(), X)
    np.testing.assert_allclose(floats, expected, 0, 1e-5 * abs(expected).max())
    np.testing.assert_array_equal(integers, hlprims.onnx.compile(built / "int8.onnx").run(X)[0])
    assert denormal > 0, "the caller's floating-point mode has changed"


def without_halide(root):
    import contextlib
    import io

    from hlprims.cli import main

    bench = ["bench", f"{root}/int8", "--seconds", "0"]
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.redirect_stderr(printed),
    ):
        codes = [main(bench), main(["verify", "reorder", "1x2x3"])]
    return codes, " ".join(printed.getvalue().split())


def test_the_board_times_a_bundle_and_says_why_it_cannot_compile(built, board):
    codes, printed = board.call("neoverse-n1", without_halide, built)
    assert codes == [0, 2]
    assert "running on neon_dot" in printed and " ms at x=1x3x24x24" in printed
    assert "compiling a kernel needs Halide 21" in printed


def test_c_programs_by_cmake_and_by_pkg_config(built, tmp_path):
    bundle, right = built / "mynet", "7x45: 12600 of 12600 right"
    configure = [tool("cmake"), "-S", EXAMPLE, f"-DCMAKE_PREFIX_PATH={bundle}", "-B"]
    run(*configure, tmp_path, CC=CROSS)
    run(tool("cmake"), "--build", tmp_path, "--target", "edges")
    options = ["--static", "--cflags", "--libs", "mynet"]
    flags = run(tool("pkg-config"), *options, PKG_CONFIG_PATH=bundle / "lib/pkgconfig").split()
    run(CROSS, "-static", EXAMPLE / "edges.c", *flags, "-o", tmp_path / "static")
    for cpu, program in zip(CPUS, ("edges", "static"), strict=True):
        printed = run(*emulator(cpu), tmp_path / program)
        assert printed.startswith("target neon\n") and right in printed

    native = subprocess.run([*configure, tmp_path / "native"], capture_output=True, text=True)
    assert native.returncode and "(for aarch64)" in " ".join(native.stderr.split())


def test_denormals_are_flushed_only_when_asked(tmp_path):
    (tmp_path / "main.c").write_text("""
        #include "float_mode.h"
        volatile float tiny = 1e-40f, seen[2];
        int main(void) {
            unsigned mode = get_float_mode();
            set_float_mode(mode | FLUSH_DENORMALS), seen[0] = tiny * 1e20f;
            set_float_mode(mode), seen[1] = tiny * 1e20f;
            return !(seen[0] == 0 && seen[1] > 0);
        }""")
    runtime = Path(hlprims.runtime.__file__).parent / "c"
    run(tool(CROSS), "-O2", f"-I{runtime}", tmp_path / "main.c", "-o", tmp_path / "main")
    run(*emulator("cortex-a53"), tmp_path / "main")


def test_another_machines_bundle_does_not_load(built):
    for name in ("int8", "mynet"):
        with pytest.raises(RuntimeError, match="built for aarch64, and this machine is x86_64"):
            hp.load(built / name)


@pytest.mark.parametrize(
    ("compiler", "targets", "message"),
    [
        ("", ["avx2", "neon"], "one architecture, but neon is for aarch64 and avx2 is for x86_64"),
        ("cc", ["neon"], f"for aarch64, but CC, `cc`, compiles for x86_64; set CC={CROSS}"),
        (CROSS, ["avx2"], f"for x86_64, but CC, `{CROSS}`, compiles for aarch64; set CC=cc"),
        (None, ["neon"], f"for aarch64 needs a C compiler, and there is no `{CROSS}`"),
        ("aarch64-no-gcc", None, "a bundle needs a C compiler, and there is no `aarch64-no-gcc`"),
    ],
)
def test_a_build_that_cannot_work_says_why(compiler, targets, message, monkeypatch, tmp_path):
    plan = hp.plan(hp.reorder, normal(1, 2, 3), "channels_last")
    tool(CROSS)
    monkeypatch.setenv("CC", compiler or "")
    monkeypatch.setenv("PATH", "" if compiler is None else os.environ["PATH"])
    with pytest.raises((RuntimeError, ValueError), match=message):
        hp.build([plan], tmp_path / "bundle", targets=targets)
    assert not (tmp_path / "bundle").exists()
