"""Users' schedules in a model, and a model's layers in users' hands."""

import pickle
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx_models import classifier, normal, parsed, quantized, segmenter

import hlprims as hp
import hlprims.onnx
from hlprims import cli, explore
from hlprims.bundles.coverage import Coverage
from hlprims.cli import problems
from hlprims.engine import tuning_log
from hlprims.engine.recipe import host_target
from hlprims.explore import tuning
from hlprims.explore.subjects import settled
from hlprims.graph import report
from hlprims.graph.lowering.jobs import at_sizes
from hlprims.graph.model import Model
from hlprims.measure.trial import Trial
from hlprims.onnx.source import OnnxSource
from hlprims.problems import dims
from hlprims.runtime import cpu

TILE = hp.schedules.ConvSchedule(2, 1)
W = np.random.default_rng(0).integers(-3, 4, (8, 3, 1, 1)).astype(np.float32)
FUNCTION = "def schedule(stages):\n    pass\n"


def layer(size="1, 3, 4, 4"):
    return parsed(f"(float[{size}] x) => (float[N, 8, P, Q] y)", "c = Conv(x, w)  y = Relu(c)", w=W)


def encoder(size):
    body = """
        q = MatMul(x, w)  b = Add(q, bias)  h = Reshape(b, heads)
        t = Transpose<perm = [0, 2, 1, 3]>(h)
        k = Transpose<perm = [0, 2, 3, 1]>(h)  s = MatMul(t, k)  m = Add(s, mask)  p = Softmax(m)
        a = MatMul(p, t)  n = LayerNormalization(a, gain)  rows = Gather(table, ids)
        e = Mul(rows, bias)  top = ReduceMax<keepdims = 0>(e)
        scaled = Mul(top, top)  y = Add(n, scaled)"""
    weights = {"w": normal(8, 8), "bias": normal(8), "gain": normal(4), "table": normal(5, 8)}
    inputs = f"float[{size}, 8] x, float[{size[0]}, 1, 1, {size[-1]}] mask, int64[{size}] ids"
    return parsed(f"({inputs}) => (float[N, 2, L, 4] y)", body, heads=[0, 0, 2, 4], **weights)


def calls(source, dtype="float32", **options):
    """Return those of the first plan, with nothing compiled."""
    planner = Model(OnnxSource(source), None, dtype, "auto", False, **options)._planner
    return planner.program(next(planner.foreseen())).calls()


def number(size):
    return dims.at(size, {"size0": 3, "size1": 300, "size2": 18})


def column(model, name):
    header, *rows, _ = model.report().splitlines()
    return {row.split()[0]: row[header.index(name) :].split("  ")[0] for row in rows}


@pytest.mark.parametrize(
    "make",
    [
        lambda _: calls(segmenter()),
        lambda _: calls(segmenter("N, 3, H, W"), "bfloat16"),
        lambda _: calls(segmenter(), schedules={"c": TILE, "small": "source"}),
        lambda _: calls(classifier("N, 3, H, W")),
        lambda _: calls(encoder("1, 6")),
        lambda _: calls(encoder("N, L")),
        lambda at: calls(quantized(segmenter(), [{"x": normal(1, 3, 16, 16)}], at, "QInt8", True)),
        lambda at: calls(quantized(classifier(), [{"x": normal(1, 3, 8, 8)}], at, "QUInt8", False)),
    ],
)
def test_each_layer_and_its_pasted_text_are_the_kernel_that_runs(make, tmp_path, capsys):
    made = [k for k in make(tmp_path) if k.label.recipe and number(k.label.condition) > 0]
    layers = [k.label._replace(recipe=at_sizes(k.label.recipe, number)) for k in made]
    rows, named = report.rows_of(layers), report.Layers(layers)
    assert list(named) == [row.layer for row in rows] and len(rows) > 4
    words = (shlex.split(row.problem) for row in rows)
    parser = cli.parser()
    for call, row, command in zip(made, rows, words, strict=True):
        (case,) = problems.read_cases(parser.parse_args(["explain", *command]))
        assert case.recipe.problem == named[row.layer].problem
        in_python = explore.problem(command[0], " ".join(command[1:]))
        for recipe in (named[row.layer], case.recipe, in_python):
            assert settled(recipe).nominal() == call.kernel, row.problem
    assert not capsys.readouterr().err


def test_a_layer_that_writes_into_a_concatenation_is_checked_as_it_runs():
    (call,) = (call for call in calls(classifier()) if call.label.name == "a")
    trial = Trial(call.label.recipe)
    assert trial.job.nominal() == call.kernel and trial.outputs[0].strides[-1] == 4 * 16
    assert trial.check() == 0


def test_pasted_problems_are_told_apart_and_a_wrong_word_fails_its_own(capsys):
    words = "mb1ic4oc4ih4kh1 plain bias rleu mb2ic4oc4ih4kh1 plain to channels_last clip(0, 6)"
    command = ["verify", "conv", *words.split(), "--post", "relu"]
    (case,) = problems.read_cases(cli.parser().parse_args(command))
    assert str(case.recipe.problem).endswith(" plain to channels_last clip(0, 6) relu")
    assert "'rleu' is no layout, type, post-op or option" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (".b.layot=ba", "did you mean 'layout'"),
        (".b.layout=abc", "each of the 2 axes once"),
        (".alpha=x", "cannot stand for"),
        (".alpha=print(1)", "the class must be one of"),
        ("add(v3)", "reads a value that comes after it"),
        ("pitches=y:8", "a name in pitches"),
        ("schedule=mine.py:f", "runs no file"),
    ],
)
def test_wrong_words(words, message):
    with pytest.raises(ValueError, match=message):
        explore.problem("gemm", f"4x4:4x4 {words}")


def test_a_function_is_compiled_once_for_all_plans_and_is_pickled_with_the_model():
    def plain(stages):
        pass

    model = hlprims.onnx.compile(layer("N, 3, H, W"), schedules={"c": plain})
    x = np.arange(30, dtype=np.float32).reshape(2, 3, 1, 5) - 9
    expected = np.maximum(np.einsum("oi,nihw->nohw", W[..., 0, 0], x), 0)
    assert np.array_equal(model.run({"x": x})[0], expected)
    assert column(model, "schedule") == {"c": "given", "c:copy": "rule"}
    assert model.layers["c"].problem.inputs[0].shape == x.shape

    # A bundle has a planner of its own, as each value of a setting does.
    planner = model._bundle_planner()
    first, later = (
        model._planner.program(next(model._planner.foreseen())),
        planner.program(planner.sketch([x.shape])),
    )
    assert first.calls()[0].kernel.custom == later.calls()[0].kernel.custom is not None
    assert pickle.loads(pickle.dumps(model.__reduce__()[1][-1])).named["c"].name == "plain"


def test_the_report_says_where_each_schedule_came_from(monkeypatch, tmp_path):
    def origins(**options):
        return {call.label.name: call.label.schedule for call in calls(segmenter(), **options)}

    assert {*origins().values()} == {"rule"}
    sources = origins(schedules="source")
    assert [name for name in sources if sources[name] == "source"] == ["padded", "small", "c", "y"]

    monkeypatch.setenv("HLPRIMS_TUNING_LOG", str(log := tmp_path / "log"))
    problem, target = calls(layer())[0].label.recipe.problem, host_target(cpu.choose_isa(None))
    key = tuning_log.Key.of("conv", problem, target)
    tuning_log.append(
        log, tuning_log.Entry("best", key, "direct", "ConvSchedule", vars(TILE), 1, 2)
    )
    first = calls(layer())[0]
    assert (first.label.schedule, first.kernel.knobs) == ("tuning log", TILE)
    first = calls(layer(), schedules={"c": replace(TILE, pixels=3)})[0]
    assert (first.label.schedule, first.kernel.knobs.pixels) == ("given", 3)


def twins():
    """Its two layers have one canonical form."""
    inputs, outputs = "float[4, 6] a, float[6, 4] b", "float[4, 6] y, float[6, 4] z"
    return parsed(f"({inputs}) => ({outputs})", "y = Sin(a)  z = Sin(b)")


@pytest.mark.parametrize("source", [classifier(), classifier("N, 3, H, W"), twins()])
def test_a_winner_for_a_layer_or_its_pasted_text_reaches_it(source, monkeypatch, tmp_path):
    def layers():
        labels = (call.label for call in calls(source) if call.label.recipe)
        return [k._replace(recipe=at_sizes(k.recipe, number)) for k in labels]

    usual = layers()
    for place, (each, row) in enumerate(zip(usual, report.rows_of(usual), strict=True)):
        op, *words = shlex.split(row.problem)
        monkeypatch.setenv("HLPRIMS_TUNING_LOG", str(log := tmp_path / f"{place}.jsonl"))
        job, pasted = settled(each.recipe), explore.problem(op, " ".join(words))
        (record := tuning._Record(each.recipe, job, log)).add("best", job, [2.0, 1.0])
        assert tuning._Record(pasted, job, log).key == record.key
        assert layers()[place].schedule == "tuning log", row.problem
        assert record.holder() == [job] == list(record.earlier())


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({"smal": TILE}, "no layer 'smal'; did you mean 'small'"),
        ({"skip": TILE}, "'skip' is fused into the layer 'padded'"),
        ({"small": TILE}, "schedule of 'small'.*PoolSchedule, not a ConvSchedule"),
        ({"large": "source"}, "schedule of 'large'.*no source kernel"),
        ({"c": hp.schedules.ConvSchedule(30, 4)}, "schedule of 'c'"),
        ({"y": {"pixel": 2}}, "schedule of 'y'.*did you mean 'pixels'"),
        ({"c": 3}, "schedule of 'c'.*not 3"),
        (TILE, "must be a dict by the names of layers"),
        ("sources", "must be a dict by the names of layers"),
    ],
)
@pytest.mark.parametrize("size", ["1, 3, 16, 16", "N, 3, H, W"])
def test_a_schedule_that_cannot_apply_is_refused(schedules, message, size):
    with pytest.raises((TypeError, ValueError), match=message):
        hlprims.onnx.compile(segmenter(size), schedules=schedules)


def test_a_bundle_has_knobs_on_one_target_and_a_function_on_all(tmp_path, monkeypatch, capsys):
    def kernels(*flags):
        command = ["compile", str(path), "-o", "-", "--shape", "x=1..4x3x4x4", *flags]
        model = cli.models.read(cli.parser().parse_args(command), takes_ranges=True)
        programs = Coverage(model._bundle_planner(), ["generic", "sse41"]).programs
        return [each[0].calls()[0].kernel for each in programs.values()]

    onnx.save(layer("N, 3, 4, 4"), path := tmp_path / "net.onnx")
    (file := tmp_path / "mine.py").write_text(FUNCTION)
    monkeypatch.setattr("hlprims.bundles.coverage.own_target", lambda _: "sse41")
    other, own = kernels("--schedule", "c=ConvSchedule(2, 1)")
    assert own.knobs == TILE != other.knobs
    assert kernels("--schedule", "c=unroll=1")[1].knobs == replace(kernels()[1].knobs, unroll=1)
    assert all(job.custom for job in kernels("--schedule", f"c={file}:schedule"))
    for flag, message in [
        ("d=source", "no layer 'd'"),
        ("c=ConvSchedule(30, 1)", "the schedule of 'c' on sse41"),
        (f"c={file}:schedul", "did you mean 'schedule'"),
        ("c", "--schedule takes source, or LAYER="),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels("--schedule", flag)
