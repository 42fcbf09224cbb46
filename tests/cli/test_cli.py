"""The command line, and the problem strings and files that it reads."""

import argparse
import json

import pytest
from support import python

import hlprims as hp
from hlprims import cli
from hlprims.cli import main
from hlprims.cli.batch_files import Reader
from hlprims.engine.registry import PRIMITIVES
from hlprims.problems.notation import Layer, with_strides_spelled_out
from hlprims.problems.window import Axis

SMALL = "mb1ic8ih4oc8kh1"


@pytest.mark.parametrize(
    ("text", "window"),
    [
        ("ih56kh3ph1", [Axis(56, 3, 1, 1, 1, 1)] * 2),
        ("iw9kw3dw1", [Axis(9, 3, 1, 2)]),
        ("id4kd2sd2", [Axis(4, 2, 2)] * 3),
        ("ih8iw9kh3ph1", [Axis(8, 3, 1, 1, 1, 1), Axis(9, 3, 1, 1, 1, 1)]),
        ("iw8ow8kw4", [Axis(8, 4, 1, 1, 1, 2)]),
        ("iw8ow4kw3sw2pw0", [Axis(8, 3, 2, 1, 0, 1)]),
        ("iw9ow2kw3pw0", [Axis(9, 3, 1, 1, 0, -5)]),
        ("iw8ow4kw1sw2", [Axis(8, 1, 2)]),
        ("_ih7oh7kh7ph3_iw7ow7kw1", [Axis(7, 7, 1, 1, 3, 3), Axis(7)]),
        ("ih9kh3sh2dh1ph1_iw7kw1", [Axis(9, 3, 2, 2, 1, 1), Axis(7)]),
        ("id4kd2sd2_ih5kh1", [Axis(4, 2, 2), Axis(5), Axis(5)]),
        ("iw9kw3pw0pw1", [Axis(9, 3, 1, 1, 1, 1)]),
    ],
)
def test_problem_strings(text, window):
    problem = PRIMITIVES["conv"].problem(f"ic2oc2{text}")
    assert (problem.batch, list(problem.window)) == (2, window)
    assert PRIMITIVES["conv"].problem(str(problem).split()[0]) == problem


def test_names_and_repeats():
    assert Layer.parse('IC1n"res2/A #1*3"') == Layer("ic1", "res2/A #1", 3)
    assert Layer.parse("ic1_nfirst") == Layer("ic1", "first")
    for text in ('ic1n"a*3"', 'ic1n"a"*3', "ic1na*3"):
        assert Layer.parse(text) == Layer("ic1", "a", 3)
    assert Layer.parse("ic1*3") == Layer("ic1", "ic1", 3)


def test_the_keys_of_old_tuning_logs_keep_their_meaning():
    old = "mb1ic4oc4_ih9oh4kh3sh2ph0_iw7ow3kw3pw0 plain"
    new = str(PRIMITIVES["conv"].problem("mb1ic4oc4ih9kh3sh2_iw7kw3sw2", layout="plain"))
    assert with_strides_spelled_out(old) == with_strides_spelled_out(new) == new
    unstrided = str(PRIMITIVES["conv"].problem("mb1ic4oc4ih9kh3sh2_iw7kw3"))
    assert with_strides_spelled_out(unstrided) == unstrided


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_batch_files_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "layers.txt"
    path.write_bytes('ic1 # café\r\n\r\n  # all\r\n\tic2n"a#b"\r\n'.encode(encoding))
    found = [(line.place[-6:], line.text) for line in Reader("conv").read(path)]
    assert found == [("line 1", "ic1"), ("line 4", 'ic2n"a#b"')]


def test_batch_files_with_options_and_other_files(tmp_path):
    (tmp_path / "inner").write_text("ic3 --batch=outer")
    (tmp_path / "outer").write_text("--mb=1,4 --dir=FWD_B ic1\n--reset ic2 \\\n --batch=inner")
    reader = Reader("conv")
    *lines, loop = reader.read(tmp_path / "outer")
    assert [line[1:3] for line in lines] == [("ic1", 1), ("ic1", 4), ("ic2", 0), ("ic3", 0)]
    assert "includes itself" in loop.error and list(reader.ignored) == ["--dir"]


def test_a_verbose_log(tmp_path, capsys):
    start = "onednn_verbose,v1,primitive,exec,cpu"
    (tmp_path / "log").write_text(
        "Epoch 1\nonednn_verbose,v1,info,oneDNN v3.13\n"
        f"{start},reorder,jit:uni,undef,src:f32::blocked:abcd::f0,,,1x8x4x4,0.01\n"
        f"{start},convolution,jit:avx2,forward_inference,src:f32::blocked:acdb::f0,,"
        "alg:convolution_direct,mb1_ic8oc8_ih4oh4kh1sh1dh0ph0_iw4ow4kw1sw1dw0pw0,1.2e-02\n"
    )
    assert main(["verify", "conv", "--batch", str(tmp_path / "log")]) == 0
    assert "1 right, 0 wrong" in capsys.readouterr().out


def test_a_bad_line_is_reported_and_the_rest_run(tmp_path, capsys):
    (tmp_path / "layers").write_text(f"{SMALL}\nic8oc8ih4\n{SMALL}\n")
    assert main(["verify", "conv", "--batch", str(tmp_path / "layers")]) == 2
    out, err = capsys.readouterr()
    assert "2 right" in out and "line 2" in err and "kh is missing" in err


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"hlprims {hp.__version__}\n"


def test_an_ascii_locale(tmp_path):
    (tmp_path / "layers").write_text(f'{SMALL}n"caf\u00e9"', "utf-8")
    words = ["bench", "conv", "--batch", str(tmp_path / "layers"), "--seconds", "0"]
    code = f"from hlprims.cli import main; raise SystemExit(main({words}))"
    assert "caf?" in python(code, LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0).stdout


def test_info(capsys):
    assert main(["info"]) == 0
    assert "calls use" in capsys.readouterr().out


def test_verify_shows_names_as_text(tmp_path, capsys):
    (tmp_path / "layers").write_text(f'{SMALL}n"[red]first[/x]"\n')
    assert main(["verify", "conv", SMALL, "--batch", str(tmp_path / "layers")]) == 0
    out = capsys.readouterr().out
    assert "[red]first[/x]" in out and "2 right, 0 wrong" in out


def test_bench_as_a_table_and_as_json(capsys):
    assert main(["bench", "conv", SMALL, "--seconds", "0"]) == 0
    assert "GFLOP/s" in capsys.readouterr().out
    assert main(["bench", "conv", SMALL, "--seconds", "0", "--mb", "3", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["gflops"] == pytest.approx(2 * 3 * 8 * 8 * 16 / result["seconds"] / 1e9)
    assert result["share_of_peak"] > 0


def test_cache_list_and_clear(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HLPRIMS_CACHE_DIR", str(tmp_path))
    for command in (
        ["verify", "reorder", "1x2x91"],
        ["cache", "list"],
        ["cache", "clear"],
        ["cache"],
    ):
        assert main(command) == 0
    out = capsys.readouterr().out
    assert "Copy 1x2x1x1x91" in out and "removed 1 kernels" in out and "0 kernels" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("verify convolution", "invalid choice"),
        ("verify conv", "there are no problems"),
        ("verify conv ic8ih4kh1", "oc is missing"),
        ("verify conv ic8oc8ih4", "kh is missing"),
        (f"verify conv {SMALL}*0", "the repeat count must be at least 1"),
        (f"verify conv {SMALL}*2x", "a * must be followed by a repeat count"),
        ("verify conv ic8oc8ih4kh1zz1", "unknown key 'zz'"),
        ("verify conv ic8oc8ih99999999999kh1", "ih must be at most"),
        ("verify conv ic8oc8ih60000kh1", "is too large"),
        ("verify conv --batch missing.txt", "missing.txt"),
        (f"verify conv {SMALL} --post rellu", "did you mean 'relu'"),
        (f"verify conv {SMALL} --post clip(1)", "expected clip(lo, hi)"),
        (f"bench conv {SMALL} --threads 0", "at least 1"),
    ],
)
def test_mistakes_get_one_line_and_status_2(arguments, message, capsys):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_bench_in_sequence_counts_repeats(capsys):
    assert main(["bench", "conv", f'{SMALL}n"a*3"', SMALL, "--sequence", "--seconds", "0"]) == 0
    assert "4 layers in sequence" in capsys.readouterr().out


def test_every_help_ends_with_an_example_that_parses():
    def commands(command):
        yield command
        for action in command._actions:
            if isinstance(action, argparse._SubParsersAction):
                yield from (each for inner in action.choices.values() for each in commands(inner))

    top = cli.parser()
    for command in commands(top):
        given = top.parse_args(cli._spelled_out(command.epilog.split()[2:]))
        for text in getattr(given, "problems", ()):
            assert not PRIMITIVES[given.primitive].is_built_in or text != "PROBLEM"


def test_a_batch_size_in_the_place_of_a_file(capsys):
    assert main(["bench", "gemm", "2x2:2x2", "--batch", "8"]) == 2
    assert "a file of problems; for a batch size, use --mb 8" in capsys.readouterr().err


def test_the_cache_is_summed_up_in_a_line(capsys):
    assert main(["verify", "reorder", "1x2x91"]) == 0
    capsys.readouterr()
    assert main(["cache"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1
