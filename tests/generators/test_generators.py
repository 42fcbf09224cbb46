"""The generators, as Halide's users meet them: on the command line and in CMake."""

import platform
import subprocess
import sys
from pathlib import Path

import halide as hl
import numpy as np
import pytest
from programs import run, tool
from support import integers, nans

import hlprims
from hlprims.cli import main
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.standard import GENERATORS

GENERATE = (sys.executable, "-m", "hlprims.generators")
CONV = ("-g", "conv", "problem=ic8oc16ih6kh3ph1")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86")
def test_the_command_line_schedules_for_the_target(tmp_path):
    target = "target=x86-64-linux-avx-f16c-fma-avx2-no_runtime"
    options = ["bias=false", "post=clip(0,6),add", "dynamic=ih"]
    run(
        *GENERATE, *CONV, "-o", tmp_path, "-e", "c_header,assembly", "-f", "layer", target, *options
    )
    header, code = ((tmp_path / f"layer.{kind}").read_text() for kind in "hs")
    (declaration,) = [line for line in header.splitlines() if line.startswith("int layer(")]
    assert declaration.count("halide_buffer_t") == 4
    assert "post1" in declaration and "bias" not in declaration
    assert "vfmadd" in code and "%ymm" in code and "%zmm" not in code


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("layot=plain", "did you mean 'layout'"),
        ("bias=maybe", "bias must be one of 'true'"),
        ("threads=0", "threads must be 'input' or from 1"),
        ("schedule=pixel=2", "did you mean 'pixels'"),
    ],
)
def test_a_wrong_parameter_is_one_line(tmp_path, word, message):
    command = [*GENERATE, *CONV, "-o", tmp_path, "target=host", word]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_a_function_from_a_file_gets_its_knobs(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import halide as hl\nimport hlprims as hp\n"
        "def f(stages, out, knobs):\n"
        "    out.func.split(out.func.args()[0], hl.Var('mine'), hl.Var('rest'), knobs.pixels, "
        "hl.TailStrategy.GuardWithIf).parallel(hl.Var('mine'))\n"
        "schedule = hp.schedules.CustomSchedule(f, hp.schedules.ConvSchedule(3, 1))"
    )
    schedule = f"schedule={tmp_path}/mine.py:schedule"
    run(*GENERATE, *CONV, "-o", tmp_path, "-e", "stmt", "target=host-no_runtime", schedule)
    assert "mine" in (tmp_path / "conv.stmt").read_text()


def test_printed_directives_serve_a_generator_which_does_not_prefetch(tmp_path, capsys):
    flags = ["--isa", "avx2", "--algorithm", "direct", "--knob", "prefetch=true"]
    assert main(["explain", "conv", "ic8oc16ih6kh3ph1", *flags, "--show", "directives"]) == 0
    (tmp_path / "mine.py").write_text(text := capsys.readouterr().out)
    target = "target=x86-64-linux-avx-f16c-fma-avx2-no_runtime"
    schedule = f"schedule={tmp_path}/mine.py:schedule"
    command = [*GENERATE, *CONV, "-o", tmp_path, "-e", "stmt", target, schedule]
    run(*command)
    assert "stages.prefetch" in text and "prefetch(" not in (tmp_path / "conv.stmt").read_text()

    (tmp_path / "mine.py").write_text(text.replace("bound_extent(c, 16)", "bound_extent(c, 8)"))
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "too_small" in done.stderr and done.stderr.count("\n") == 1


def test_add_halide_library(tmp_path):
    """The project packs weights with one generated library, and convolves with another."""
    found = Path(hl.install_dir())
    packages = (found.parent, Path(hlprims.__file__).parent.parent)
    run(
        *(tool("cmake"), "-S", Path(__file__).parents[2] / "examples/halide", "-B", tmp_path),
        f"-DCMAKE_PREFIX_PATH={next(found.glob('lib*/cmake'))}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DHalide_PYTHON_LAUNCHER=env;PYTHONPATH={':'.join(map(str, packages))}",
    )
    run(tool("cmake"), "--build", tmp_path)
    assert run(tmp_path / "layer") == "corner 33, middle 73\n"


def test_the_list_shows_every_generator_and_parameter(capsys):
    assert main(["build", "--list"]) == 0
    words = capsys.readouterr().out.split()
    for primitive in PRIMITIVES.values():
        assert {primitive.name, "problem", "dynamic", *primitive.options} <= set(words)


def test_threads_may_be_an_input_on_halides_own_runtime():
    """Winograd's shared band has parallel loops within parallel loops."""
    knobs = "height=2,width=2,tiles=4,vectors=1,columns=4,rows=2,images=1,shared=true"
    options = {"problem": "ic16ih8oc48kh3ph1", "algorithm": "winograd", "schedule": knobs}
    with hl.GeneratorContext(hl.get_host_target()):
        conv = GENERATORS["conv"](options | {"threads": "input"}).compile_to_callable()
    x, w = integers(1, 16, 8, 8), integers(48, 16, 3, 3, seed=1)
    primitive = PRIMITIVES["conv"]
    (expected,) = primitive.reference(primitive.problem(options["problem"]), {"x": x, "w": w})
    for count in (-1, 1, 2, 3, 16, 64):
        y = nans(1, 1, 8, 8, 48)
        conv(count, x.transpose(0, 2, 3, 1)[:, None].copy(), w[:, :, None], y)
        np.testing.assert_array_equal(y[:, 0].transpose(0, 3, 1, 2), expected)
