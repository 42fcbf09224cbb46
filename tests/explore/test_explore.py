"""Trying, explaining and comparing schedules. No test here depends on how fast anything ran."""

import os
import pickle
import signal
import time
from dataclasses import replace

import halide as hl
import numpy as np
import pytest
from support import BEST, integers, needs

import hlprims as hp
from hlprims import explore
from hlprims.algorithms.base import c, x
from hlprims.cli import main
from hlprims.explore import tasks
from hlprims.generators import assembly
from hlprims.schedules import ConvSchedule, CustomSchedule

LAYER = explore.problem("conv", "mb1ic16ih8oc32kh3ph1", algorithm="direct")
BRIEF = {"seconds": 0.001}


def by_vectors(stages, out, target):
    out.func.vectorize(c, target.lanes)
    stages.accumulator.compute_at(out.func, x).vectorize(c, target.lanes)
    stages.accumulator.update().vectorize(c, target.lanes)


def crashes(stages):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(stages):
    time.sleep(600)


def races(stages):
    stages.accumulator.update().allow_race_conditions().vectorize(stages.taps.x)


def mistypes(stages):
    stages.acumulator.compute_root()


def test_an_attempt_tells_what_the_knobs_became():
    needs("avx2")
    knobs = ConvSchedule(pixels=4, vectors=2, unroll=2, copy_input=True)
    result = explore.attempt(LAYER, knobs, isa="avx2", **BRIEF)
    row = result.record()
    assert (row["fmas"], row["loads"], row["spills"], row["error"]) == (16, 12, 0, 0)
    assert 11 <= row["registers"] <= 16 and row["pixels"] == 4
    assert row["gflops"] == pytest.approx(2 * 64 * 32 * 16 * 9 / result.seconds / 1e9)
    assert result.intensity == pytest.approx(2 * 64 * 32 * 16 * 9 / 4 / (64 * 48 + 32 * 16 * 9))
    assert "produce accumulator" in result.code.loop_nest
    assert "ramp(" in result.code.statement
    assert f"{row['kernel_spills']} in the kernel, 0 of them in" in result.report()
    assert "16 FMAs" in result.report() and "vfmadd" in result.report()
    page = result._repr_html_()
    assert page.count("<details>") == 4 and "&lt;" in page


def test_the_counts_of_an_inner_loop():
    text = """.LBB0_1: # =>This Inner Loop Header: Depth=1
\tvmovups (%rax,%rcx,4), %ymm0
\tvfmadd231ps 32(%rdx), %ymm0, %ymm1 # ymm1 = (ymm0 * mem) + ymm1
\tvfmadd231ps %ymm0, %ymm0, %ymm2 # ymm2 = (ymm0 * ymm0) + ymm2
\tvmovups %ymm2, 64(%rsp) # 32-byte Spill
\tleaq 8(%rcx), %rcx
\tjne .LBB0_1
\tvaddps 64(%rsp), %ymm8, %ymm9 # 32-byte Folded Reload
\tretq"""
    loop = assembly.hottest(text)
    assert (loop.fmas, loop.loads, loop.spills, loop.registers) == (2, 2, 1, 3)
    assert assembly.spills(text) == 2


def test_a_bad_schedule_costs_only_itself():
    schedules = [races, mistypes, crashes, by_vectors, ConvSchedule(30, 30)]
    results = explore.compare(LAYER, schedules, **BRIEF)
    assert [result.label for result in results] == ["by_vectors"]
    why = results.failures
    assert "crashed" in why["crashes"] and "is off by" in why["races"]
    assert "acumulator" in why["mistypes"] and "registers" in why[str(schedules[-1])]
    assert "crashes failed" in str(results)


def test_an_attempt_has_a_time_limit():
    with pytest.raises(TimeoutError, match="time limit"):
        explore.attempt(LAYER, hangs, time_limit=0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explore.problem("cnov", "mb1"), "did you mean 'conv'"),
        (lambda: explore.attempt("conv"), "explore.problem"),
        (lambda: explore.attempt(LAYER, lambda stages, tagret: None), "did you mean 'target'"),
        (lambda: explore.attempt(LAYER, seconds=float("nan")), "seconds must be"),
        (lambda: explore.sweep(LAYER, {"pixel": [1]}), "did you mean 'pixels'"),
        (lambda: explore.sweep(LAYER, {"rows": range(1, 10**12)}), "from 1 to 2000 points"),
        (lambda: explore.compare(LAYER, "source"), "must be a list"),
        (lambda: explore.autoscheduler("adams"), "Adams2019"),
        (lambda: explore.bars([]), "no results"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_sweep_goes_past_the_register_budget_only_if_asked():
    needs("avx2")
    pytest.importorskip("matplotlib").use("agg")
    layer, start = explore.problem("conv", "mb1ic32ih8oc32kh1"), ConvSchedule(2, 4, depth=32)
    grid = {"pixels": [2, 5]}
    refused = explore.sweep(layer, {"pixels": [5]}, start, isa="avx2", **BRIEF)
    assert not refused and "needs 25 vector registers" in refused.failures["pixels=5"]

    results = explore.sweep(layer, grid, start, isa="avx2", may_spill=True, **BRIEF)
    rows = results.records()
    assert [(row["pixels"], row["spills"] > 0) for row in rows] == [(2, False), (5, True)]
    speeds = [row["gflops"] for row in rows]
    heat = explore.heatmap(results, "pixels", "vectors")
    assert heat.images[0].get_array().tolist() == [speeds]
    assert [text.get_text().endswith("*") for text in heat.texts] == [False, True]
    assert [bar.get_width() for bar in explore.bars(results, "isa", "pixels").patches] == speeds
    assert [line.get_ydata()[0] for line in explore.roofline(results).lines[-2:]] == speeds


def test_an_autoscheduler_stands_in_a_comparison():
    layer = explore.problem("gemm", "16x16:16x16")
    results = explore.compare(layer, [explore.autoscheduler("Mullapudi2016")], **BRIEF)
    assert not results.failures and results.best.label == "Mullapudi2016"


def test_a_function_serves_calls_plans_and_bundles(tmp_path):
    block = hl.Var("block")

    def local(stages, out, knobs):  # like a notebook's, it cannot be imported
        out.func.split(c, block, c, knobs.vectors * 4).vectorize(c)

    data, w = integers(1, 6, 6, 8).transpose(0, 3, 1, 2), integers(8, 8, 3, 3, seed=1)
    expected = hp.conv(data, w)
    np.testing.assert_array_equal(hp.conv(data, w, schedule=by_vectors, isa="generic"), expected)
    plan = hp.plan(
        hp.conv, data, hp.constant(w), schedule=CustomSchedule(local, ConvSchedule(1, 1))
    )
    assert "local with ConvSchedule(pixels=1" in str(plan)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(plan))(data), expected)
    bundle = hp.load(hp.build({"layer": plan}, tmp_path / "mine", targets=[BEST]))
    np.testing.assert_array_equal(bundle.layer(data, w), expected)
    assert "local with" in (tmp_path / "mine" / "manifest.json").read_text()


def test_a_function_that_is_defined_again_is_compiled_again():
    data, w = np.ones((1, 2, 3), np.float32), np.ones((1, 2, 3), np.float32)
    assert hp.conv(data, w, schedule=lambda stages: None).item() == 6
    assert hp.conv(data, w, schedule=lambda stages: races(stages)).item() == 3


def test_a_custom_post_op_is_checked_against_the_plain_schedule():
    data, w = integers(1, 4, 4, 8).transpose(0, 3, 1, 2), integers(16, 8, 1, 1, seed=1)
    plan = hp.plan(hp.conv, data, hp.constant(w), post=[hp.post.custom(lambda v: v * v)])
    results = explore.compare(plan, [by_vectors, races], **BRIEF)
    assert len(results) == 1 and list(results.failures) == ["races"]


def test_each_candidate_meets_fresh_nans(monkeypatch, threads):
    """A kernel that writes nothing must not pass on the result of the one before it."""
    job = LAYER.job(["w"])
    idle, run = replace(job, digest="idle"), tasks.Trial.run.func
    run_or_idle = property(lambda trial: (lambda: None) if trial.job is idle else run(trial))
    monkeypatch.setattr(tasks.Trial, "run", run_or_idle)
    with pytest.raises(explore.WrongResultError, match="off by inf"):
        tasks.race(LAYER, [job, idle], 1, 0)


def test_explain(capsys, tmp_path):
    assert main(["explain", "max_pool", "mb1ic16ih8kh2sh2", "--knob", "pixels=2"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("pixels=2", "exact", "roof", "Loop nest", "Inner loop"))

    (tmp_path / "mine.py").write_text(
        "def plain(stages, out):\n    out.func.unroll(out.func.args()[0])\n"
    )
    mine = ["--function", f"{tmp_path}/mine.py:plain", "--show", "loop_nest"]
    assert main(["explain", "conv", "mb1ic2iw8oc2kw3", *mine]) == 0
    assert "unrolled c" in capsys.readouterr().out
    (tmp_path / "mine.py").write_text("def plain(stages:")
    assert main(["explain", "conv", "mb1ic2iw8oc2kw3", *mine]) == 2
    assert "raised SyntaxError" in capsys.readouterr().err
    for text, message in [
        ("def plain(stages):\n\n    stages.sum\n", "mine.py:plain, line 3, raised AttributeError"),
        ("\ufeffplain = 1\r\nplain.knobs = 2\r\n", "mine.py:plain, line 2, raised AttributeError"),
        ("", "defines nothing"),
    ]:
        (tmp_path / "mine.py").write_bytes(text.encode())
        assert main(["explain", "conv", "mb1ic2iw8oc2kw3", *mine]) == 2
        assert message in capsys.readouterr().err
    assert main(["explain", "gemm", "8x8:8x8", "--knob", "rows=many"]) == 2
    assert "rows must be an int" in capsys.readouterr().err
