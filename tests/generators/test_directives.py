"""A schedule that is written as directives, and run again, makes the same loops."""

import ast
import dataclasses
import re
from functools import partial

import halide as hl
import numpy as np
import pytest
import random_problems
from support import every_primitive, job_of

import hlprims as hp
from hlprims.algorithms.base import c, n, x, y
from hlprims.cli import main
from hlprims.engine import requests
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators import directives, loop_names, pipeline
from hlprims.schedules import ConvSchedule, CustomSchedule, FusionSchedule
from hlprims.schedules.custom import CustomNest, for_any_target

LAYERS = [
    ("conv", "mb1ic512ih7oc512kh3ph1", "avx2", {}),
    ("conv", "mb1ic512ih7oc512kh3ph1", "avx512", {"algorithm": "direct"}),
    ("conv", "mb1ic64ih28oc64kh3ph1", "sse41", {"schedule": "source", "layout": "blocked8"}),
    ("gemm", "49x3000:3000x528", "avx2", {"dynamic": True, "constant_b": True}),
    ("max_pool", "mb1ic64ih28kh3ph1", "avx2", {"indices": "window"}),
]
"""What small random problems seldom reach: prefetches, splits by run-time sizes, shared loops."""


def round_trip(job):
    """Return the job's text, its pipeline, and the pipeline that the text makes."""
    first, recording = directives.recorded(job)
    text, defined = directives.written(job, recording), {}
    exec(text, defined)
    schedule = CustomSchedule(defined["schedule"])
    assert schedule.knobs == job.knobs
    assert max(map(len, text.splitlines())) <= 100
    assert set(re.findall(r"from (\S+) import", text)) == {"hlprims.schedules"}
    assert "$" not in text
    again = dataclasses.replace(job.nominal(), custom=CustomNest.of(schedule))
    return text, first, pipeline.scheduled(again)


def nest_of(scheduled):
    return loop_names.loop_nest(scheduled.job)


def lowered(scheduled):
    """Return the loops, allocations, stores and prefetches, without their names and addresses.

    Halide orders terms by the names that it has numbered, so whole statements need not agree.
    """
    statement = pipeline.compiled(scheduled, "kernel", "stmt")[0].decode()
    loops, sizes = r"(for|parallel) \(.*?(?:, (\d+))?\) {", r"allocate \S+\[(\w+(?: \* \d+)*)"
    stores = r"(predicate|prefetch) ?\(|^ *\S+\[(?:ramp\(.*, (\d+)\).*|.*)(\] = )"
    return re.findall("|".join([loops, sizes, stores]), statement, re.M)


@pytest.mark.slow
@every_primitive
def test_every_nest_makes_the_same_loops_again(name):
    kinds = {}
    for seed in range(60 if name.startswith("conv") else 6):
        _, job = random_problems.draw(name, seed)
        kinds.setdefault(type(job.knobs), {}).setdefault(job.target.lanes, job)
    for kind, jobs in kinds.items():
        # Writing and running the text is quick for every target, and lowering it is not.
        *_, (text, first, again) = map(round_trip, jobs.values())
        if name != "conv_backward_data" or kind not in PRIMITIVES["conv"].schedules:
            assert nest_of(first) == nest_of(again), text


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text", "isa", "options"), LAYERS, ids=str)
def test_real_layers_lower_to_the_same_statement(name, text, isa, options):
    text, first, again = round_trip(job_of(name, text, isa, **options)[1])
    assert lowered(first) == lowered(again), text


def test_fused_layers_are_written_whole():
    image = np.ones((2, 19, 6, 8), np.float32).transpose(0, 3, 1, 2)
    conv = partial(hp.conv, w=hp.constant(np.ones((8, 8, 1, 1), np.float32)))
    layers, knobs = (conv, partial(hp.max_pool, kernel=2)), FusionSchedule(rows=3, bands=2)
    recipe, constants = requests._ingredients(hp.fuse, (image, *layers), {"schedule": knobs}, True)
    try:
        text, first, again = round_trip(recipe.job(tuple(constants)))
    finally:
        del PRIMITIVES[recipe.primitive]
    assert nest_of(first) == nest_of(again) and "stages.layers[0].stages.accumulator" in text


def unusual(stages, out, inputs):
    xo, xi, lane = hl.vars("xo xi lane")
    width = inputs[0][1].dim(1).extent()
    out.func.split(x, xo, xi, (-(1 - width) // (2 * (width - 7)) + 4 - 1) // 1)
    out.func.specialize((width > 4) & ~(3 - width % 2 == 2)).vectorize(c, 4)
    out.func.split(y, y, lane, 1).vectorize(n, 1).reorder(c, xi, xo).parallel(y).serial(y).unroll(
        lane
    )
    out.func.prefetch(image=inputs[0][1], at=xo, offset=2, **{"from": xo})
    stages.source.in_(stages.accumulator).compute_at(out.func, xo).align_bounds(x, 1)
    stages.accumulator.compute_root().compute_at(out.func, xo).store_at(hl.LoopLevel.root())


def test_a_users_function_is_written_without_what_does_nothing():
    job = job_of("conv", "mb1ic4ih9oc4kh3", "avx2", unusual, dynamic=True)[1]
    text, first, again = round_trip(job)
    assert lowered(first) == lowered(again)
    assert not re.search(r"lane|reorder|parallel|serial|align|compute_root|, 1\)\.", text)
    assert 'offset=2, **{"from": xo})' in text and "+ 3" in text and "// 1" not in text
    assert "-(1 - inputs" in text and ".extent() - 7)" in text


def test_what_cannot_be_written_says_so():
    def own(stages, out):
        out.func.split(x, x, hl.Var("xi"), hl.Param(hl.Int(32), "width"))

    job = job_of("conv", "mb1ic4ih9oc4kh3", "avx2", own)[1]
    split = hl.Func.split
    with pytest.raises(ValueError, match="cannot be written as directives: it uses its own Param"):
        directives.written(job, directives.recorded(job)[1])
    assert hl.Func.split == split


@pytest.mark.parametrize("bound", ["bound_extent", "bound_storage"])
def test_a_bound_that_is_smaller_than_the_tile_is_refused(bound, capsys):
    """Halide would make a kernel that writes nothing and succeeds."""

    def schedule(stages, out):
        out.func.split(x, x, hl.Var("pixel"), 4).parallel(y)
        getattr(stages.accumulator.compute_at(out.func, x), bound)(x, 2)

    image = np.ones((1, 8, 8, 4), np.float32).transpose(0, 3, 1, 2)
    with pytest.raises(RuntimeError, match=r'always fails .*too_small\(.*"accumulator'):
        hp.conv(image, np.ones((4, 4, 1, 1), np.float32), schedule=schedule)
    assert not capsys.readouterr().out


def test_loops_have_the_names_of_their_axes():
    def loops(name, text):
        job = job_of(name, text, "avx2", "source")[1]
        return re.findall(r"(?:for|unrolled) ([^ :]+)", nest_of(pipeline.scheduled(job.nominal())))

    found = loops("conv", "mb1ic64ih28oc64kh3")
    assert [name for name in found if name in ("ic", "kx", "ky")] == ["ky", "kx", "ic"]
    # Past four axes, Halide numbers them.
    found += loops("avg_pool_backward", "mb1ic8ih9kh3")
    assert "oy" in found and all(re.fullmatch(r"[a-z]+(_[a-z]+)*", name) for name in found)


def test_carried_knobs_yield_to_given_ones_and_serve_one_target():
    def schedule(stages):
        pass

    schedule.knobs = ConvSchedule(2, 2)
    assert CustomSchedule(schedule, ConvSchedule(3, 2)).knobs.pixels == 3
    assert for_any_target(schedule) is for_any_target(CustomSchedule(schedule)) is None


def test_the_printed_file_makes_the_same_inner_loop(capsys, tmp_path):
    def explained(*flags):
        assert main(["explain", "conv", "mb1ic32ih6oc32kh3", *flags]) == 0
        return capsys.readouterr().out

    flags = ("--algorithm", "direct", "--knob", "pixels=2")
    (tmp_path / "mine.py").write_text(text := explained(*flags, "--show", "directives"))
    ours = explained(*flags, "--show", "directives", "--show", "inner_loop")
    mine = explained("--function", f"{tmp_path}/mine.py:schedule", "--show", "inner_loop")
    assert "pixels=2" in text and text in ours
    operations = [
        re.findall(r"^[a-z]\w+", report.split("Inner loop")[1], re.M) for report in (ours, mine)
    ]
    assert operations[0] == operations[1] != []
    # The CPU need not have the target.
    assert "for avx512_bf16" in explained(
        "--isa", "avx512_bf16", "--dtype", "bfloat16", "--show", "directives"
    )


def test_a_long_message_stays_one_string():
    message = 'it\'s a "message" of many words, \\ with a\nline break; ' * 3

    def schedule(stages, out):
        out.func.specialize(out.threads > 1)
        out.func.specialize_fail(message)

    _, job = job_of("conv", "mb1ic4ih4oc4kh1", "avx2", schedule=schedule)
    source = ast.parse(directives.written(job, directives.recorded(job)[1]))
    assert message in [node.value for node in ast.walk(source) if isinstance(node, ast.Constant)]
