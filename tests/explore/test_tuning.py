"""The search and its log. No test here depends on which candidate was the fastest."""

import contextlib
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import every_primitive, integers, needs, python, text_for

import hlprims as hp
from hlprims import explore
from hlprims.bundles import spec
from hlprims.cli import main
from hlprims.engine import requests
from hlprims.explore import racing, tasks, tuning
from hlprims.explore.search import Search
from hlprims.explore.subjects import recipe_of
from hlprims.measure import timing
from hlprims.runtime import _native, cpu
from hlprims.schedules import ConvSchedule, CustomSchedule

STORED = Path(__file__).parents[1] / "data" / "format1" / "tuning.jsonl"
BEST_CONV = json.loads(STORED.read_text().splitlines()[2])
LAYER = explore.problem("conv", "mb1ic16ih8oc32kh3ph1")
POOL = "mb1ic16ih8kh2sh2"
X, W = integers(1, 8, 8, 16).transpose(0, 3, 1, 2), integers(32, 16, 3, 3, seed=1)


@pytest.fixture
def log(tmp_path, monkeypatch, threads):
    threads(1)
    monkeypatch.setenv("HLPRIMS_TUNING_LOG", str(tmp_path / "tuning.jsonl"))
    yield tmp_path / "tuning.jsonl"
    requests.forget_plans()


@pytest.fixture
def stored(log, monkeypatch):
    """The stored log, on a machine like the one that it names."""
    needs("sse41")
    monkeypatch.setattr(cpu, "model", lambda: "Test CPU")
    monkeypatch.setenv("HLPRIMS_MAX_ISA", "sse41")
    log.write_bytes(STORED.read_bytes())
    return log


def add(log, **changes):
    with log.open("a") as file:
        print(json.dumps(BEST_CONV | changes), file=file)


def test_a_log_of_format_1_serves_plans_calls_and_builds(stored, tmp_path):
    lines = [json.loads(line) for line in STORED.read_text().splitlines()]
    assert [{"format": 1} | entry for entry in explore.read_log(STORED)] == lines

    plan = hp.plan(hp.conv, X, hp.constant(W), padding=1)
    assert "pixels=3, vectors=2" in str(plan) and "from the tuning log (1.50x" in str(plan)
    np.testing.assert_array_equal(plan(X), hp.conv(X, W, padding=1, schedule="source"))
    # These entries name only some of the knobs, as all do once a knob has been added.
    assert "order='IJK'" in str(hp.plan(hp.gemm, integers(8, 8), integers(8, 8)))
    assert "pixels=3" in str(hp.plan(hp.max_pool, X, 2))

    (tmp_path / "net.toml").write_text(
        'name = "net"\n[[kernel]]\nname = "a"\nop = "conv"\nproblem = "mb1ic16ih8oc32kh3ph1"'
    )
    jobs = spec.read(tmp_path / "net.toml").kernels[0].jobs
    assert jobs["sse41"].knobs.rows == 5 and not jobs["avx2"].tuned


def test_reading_a_log_needs_no_halide(stored):
    python("""
        import sys
        from hlprims import explore
        from hlprims.runtime import cpu
        cpu.model = lambda: "Test CPU"
        hp.set_num_threads(1)
        assert explore.problem("conv", "mb1ic16ih8oc32kh3ph1").job().tuned
        assert "halide" not in sys.modules and "matplotlib" not in sys.modules
    """)


@pytest.mark.parametrize(
    "other",
    [{"cpu": "Other"}, {"threads": 2}, {"target": "avx2"}, {"dynamic": "ih"}, {"kind": "trial"}],
)
def test_an_entry_for_anything_else_is_not_used(stored, other):
    stored.write_text("")
    add(stored, **other)
    assert not LAYER.job().tuned
    add(stored)
    assert LAYER.job().tuned


@pytest.mark.parametrize("among", ["auto", "winograd"])
def test_a_winograd_winner_falls_back_under_auto(stored, among):
    knobs = {"height": 6, "width": 6, "tiles": 2, "vectors": 2}
    names = {"algorithm": "winograd", "schedule": "WinogradSchedule", "among": among}
    add(stored, problem="mb1ic64oc64_ih28oh28kh3ph1 channels_last", knobs=knobs, **names)
    for algorithm in ("auto", "winograd"):
        job = explore.problem("conv", "mb1ic64ih28oc64kh3ph1", algorithm=algorithm).job(["w"])
        assert job.tuned and job.knobs.height == 6 and job.knobs.fallback == (algorithm == "auto")


def test_a_search_under_auto_never_drops_the_fallback():
    recipe = explore.problem("conv", "mb1ic64ih28oc64kh3ph1")
    search = Search([seed := recipe.job(["w"])], recipe.problem, (), is_auto=True)
    search.costs[seed] = 1
    assert {job.knobs.fallback for job in search.propose(1000)} == {True}


def test_an_entry_does_not_overrule_the_caller(stored):
    knobs = {"height": 2, "width": 2, "tiles": 2, "vectors": 2}
    problem = "mb1ic256oc256_ih4oh4kh3ph1 channels_last"
    add(stored, problem=problem, algorithm="winograd", schedule="WinogradSchedule", knobs=knobs)
    deep = "mb1ic256ih4oc256kh3ph1"
    assert explore.problem("conv", deep).job(["w"]).tuned
    assert not explore.problem("conv", deep, algorithm="direct").job(["w"]).tuned
    assert not explore.problem("conv", deep, schedule="source").job(["w"]).tuned
    # It would transform its weights at every call.
    assert explore.problem("conv", deep).job().algorithm == "direct"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"knobs": {"pixels": 9, "vectors": 9}}, "vector registers"),
        ({"knobs": {"pixels": 2, "gone": 1}}, "has no knob 'gone'"),
        ({"knobs": {"pixels": "__import__('os').abort()"}}, "pixels must be an int"),
        ({"schedule": "os.abort"}, "schedule must be one of"),
        ({"format": 2}, "line 6 .* upgrade"),
        ({"kind": "winner"}, "line 6 .* kind must be one of .* not 'winner'"),
        ({"seconds": -1}, "line 6 .* no time"),
        ({"threads": [1]}, "line 6 .* threads must be an int, not a list"),
        ({"seconds": "1"}, "line 6 .* seconds must be a number"),
        ({"seconds": 10**400}, "line 6 .* seconds"),
    ],
)
def test_a_bad_entry_gives_way_to_the_one_before(stored, changes, message):
    add(stored, **changes)
    with pytest.warns(UserWarning, match=message):
        assert LAYER.job().knobs.rows == 5


def test_a_log_as_an_editor_saves_it(stored):
    lines = STORED.read_text().splitlines()
    stored.write_text("\ufeff" + "\r\n\r\n".join(lines[2:] + lines[:2]))
    assert LAYER.job().tuned and len(explore.read_log()) == 5
    stored.write_text(STORED.read_text(), "utf-16")
    with pytest.warns(UserWarning, match="UTF-8"):
        assert not LAYER.job().tuned


def test_another_file_is_never_appended_to(tmp_path, capsys):
    (notes := tmp_path / "notes.txt").write_text("mb1ic16ih8kh2\n")
    assert main(["tune", "max_pool", POOL, "--log", str(notes)]) == 2
    assert "not a tuning log" in capsys.readouterr().err and notes.read_text() == "mb1ic16ih8kh2\n"
    assert main(["tune", "max_pool", POOL, "--budget", "0"]) == 2


def test_ctrl_c_loses_nothing_and_a_second_run_resumes(log):
    command = [sys.executable, "-m", "hlprims", "tune", "max_pool", POOL, "--threads", "1"]
    with subprocess.Popen([*command, "--budget", "120"], stderr=subprocess.PIPE, text=True) as run:
        while run.poll() is None and not (log.exists() and log.read_text().count("\n") >= 2):
            time.sleep(0.02)
        run.send_signal(signal.SIGINT)
        assert "run again to resume" in run.communicate()[1] and run.returncode == 130
    first = explore.read_log()
    assert len(first) >= 2 and "default rule" in str(hp.plan(hp.max_pool, X, 2))
    log.write_text(before := log.read_text() + '{"format": 1, "kind": "tri')

    with pytest.warns(UserWarning, match="torn"):
        tuned = explore.tune(explore.problem("max_pool", POOL), 0.1)
        *trials, best = explore.read_log()
        assert "from the tuning log" in str(hp.plan(hp.max_pool, X, 2))
    assert log.read_text().startswith(before) and tuned.resumed == len(first)
    assert len({str(trial["knobs"]) for trial in trials}) == len(first) + tuned.tried
    assert best["kind"] == "best" and best["knobs"] == asdict(tuned.schedule)
    assert tuned.speedup >= 1


def fragile(stages, knobs):
    if knobs.pixels == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    if knobs.pixels == 3:
        time.sleep(600)


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_candidate(log):
    layer, mine = explore.problem("conv", "mb1ic2iw8oc2kw3"), ConvSchedule(2, 1)
    schedule = CustomSchedule(fragile, mine)
    tuned = explore.tune(layer, 0.1, schedule=schedule, only=["pixels"], parallel=3, time_limit=1)
    assert (tuned.tried, tuned.failed) == (3, 2)
    assert tuned.schedule.function is fragile and not log.exists()


def test_a_dask_cluster(log):
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(dashboard_address=None, **settings) as cluster,
        distributed.Client(cluster) as client,
        distributed.get_task_stream(client) as stream,
    ):
        layer = explore.problem("max_pool", POOL)
        tuned = explore.tune(layer, 0.1, executor=client.get_executor(), parallel=2)
    assert len(stream.data) == tuned.tried > tuned.failed == 0
    assert [entry["kind"] for entry in explore.read_log()] == ["trial"] * tuned.tried + ["best"]


def test_noise_cannot_win_a_final():
    lucky_once = [[10, 5, 9.9], [10, 10.1, 9.9], [10, 5, 9.9]]
    assert racing.judge(lucky_once) == (0, 1)
    assert racing.judge([[10, 9, 8], [20, 18, 16], [10, 9, 9]]) == (2, 1.25)


def search_of(recipe):
    recipe = recipe_of(recipe)
    return Search(tuning._seeds(recipe, ()), recipe.problem, (), recipe.algorithm == "auto")


@pytest.mark.parametrize(
    ("op", "text"),
    [("conv", "mb1ic64ih28oc64kh3ph1"), ("conv", "mb1ic64ih14oc256kh1"), ("gemm", "96x64:64x192")],
)
def test_what_the_model_calls_slow_is_not_tried_first(op, text):
    recipe = explore.problem(op, text)
    search = search_of(recipe)
    (default,) = search.propose(1)
    search.costs[default] = 1
    jobs = [default, *search.propose(1000)]
    times = [job.knobs.estimate(recipe.problem.planned(), job.target) or math.inf for job in jobs]
    assert max(times[:8]) < 1.15 * times[0] and max(set(times) - {math.inf}) > 1.5 * times[0]


@pytest.fixture
def clock(monkeypatch):
    """Workers that only move a clock: a compile takes 1.5 s, and a tenth of them for ever."""

    class Pretended(contextlib.AbstractContextManager):
        now, builds, colds, width = 0.0, itertools.count(1), set(), 2
        paused = contextlib.nullcontext

        def __init__(self, time_limit=0, most=2):
            self.time_limit = time_limit

        def __exit__(self, *_):
            pass

        def submit(self, *_):
            future, hangs = Future(), next(self.builds) % 10 == 0
            future.due = self.now + (self.time_limit if hangs else 1.5)
            future.set_exception(TimeoutError()) if hangs else future.set_result(None)
            return future

        def call(self, _race, _recipe, jobs, _threads, seconds, cold):
            Pretended.now += len(jobs) * (seconds + 0.01)
            self.colds.add(cold)
            return [tasks.Timed(1 + abs(job.knobs.unroll - 8), 0) for job in jobs]

    def wait(futures, timeout, _):
        due = max(min(future.due for future in futures), Pretended.now)
        Pretended.now = due if timeout is None else min(due, Pretended.now + max(timeout, 0))
        return SimpleNamespace(done=[future for future in futures if future.due <= Pretended.now])

    monkeypatch.setattr(racing, "wait", wait)
    for module in (racing, tuning):
        monkeypatch.setattr(module, "Workers", Pretended)
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: Pretended.now))
    return Pretended


@pytest.mark.parametrize(("budget", "stopped_by"), [(8, "budget"), (20, "budget"), (900, "search")])
def test_a_search_keeps_to_its_budget_and_lists_its_trials(log, clock, budget, stopped_by):
    layer, bests = replace(LAYER, algorithm="direct"), []
    only = ["unroll"] if stopped_by == "search" else ["unroll", "rows", "depth"]
    tuned = explore.tune(layer, budget, only=only, on_best=bests.append)
    assert clock.now == tuned.elapsed <= budget and f"the {stopped_by} ran out" in str(tuned)
    assert [asdict(t.knobs) for t in tuned.trials] == [e["knobs"] for e in explore.read_log()[:-1]]
    # A compile that the budget cut short is no failure, and a later run tries it again.
    assert bool(tuned.failed) == (stopped_by == "search")
    speedups = [best.speedup for best in bests]
    assert speedups == sorted(set(speedups)) and bests[-1].knobs == tuned.schedule
    assert clock.colds == {False}


def test_a_models_layer_is_timed_with_cold_weights(log, clock):
    onnx = pytest.importorskip("onnx")
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
    """)
    onnx.save(graph, path := log.with_name("net.onnx"))
    assert main(["tune", str(path), "--budget", "4", "--layers", "1"]) == 0
    assert clock.colds == {True} and all(entry["cold"] for entry in explore.read_log())


def test_each_cold_call_follows_the_eviction_of_its_packed_weights(monkeypatch, threads):
    threads(1)
    recipe, evict, sizes = explore.problem("conv", "mb1ic2iw8oc2kw3"), _native.evict, []
    monkeypatch.setattr(_native, "evict", lambda array: (evict(array), sizes.append(array.nbytes)))
    job = recipe.job(["w"])
    tasks.race(recipe, [job], 1, 1e-9)
    assert not sizes
    tasks.race(recipe, [job], 1, 1e-9, cold=True)
    assert sizes == [job.inputs[1].nbytes] * timing.MIN_ROUNDS


def test_the_search_finds_the_bottom_of_a_bowl_in_another_algorithm():
    def cost(knobs):
        if not isinstance(knobs, ConvSchedule):
            return 1
        distance = abs(math.log2(knobs.rows / 16)) + abs(math.log2(knobs.unroll / 8))
        return 0.7 + 0.08 * distance + 0.1 * (not knobs.channels_outer)

    search = search_of(explore.problem("conv", "mb1ic64ih56oc64kh3ph1"))
    assert search.propose(1)[0].algorithm == "winograd"
    for _ in range(100):
        (job,) = search.propose(1)
        search.costs[job] = cost(job.knobs)
    assert min(search.costs.values()) == 0.7


@every_primitive
def test_every_primitive_has_checked_candidates_that_survive_the_log(name, log):
    recipe = recipe_of(explore.problem(name, text_for(name)))
    search = search_of(recipe)
    record = tuning._Record(recipe, search.propose(1)[0], log)
    for _ in range(3):
        for job in search.propose(4):
            assert job not in search.costs
            search.costs[job] = 1 / record.add("trial", job, [1.0, 2.0]).speedup
    assert len(search.costs) > 4 and record.earlier() == search.costs
