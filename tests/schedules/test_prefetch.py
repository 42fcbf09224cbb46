"""Weights and maps are fetched from the inner loop, into L2, and that changes no result."""

import math
import re
from dataclasses import replace

import pytest
from support import check, job_of

from hlprims.generators import assembly, pipeline
from hlprims.schedules import ConvSchedule, GemmSchedule, WinogradSchedule

BYTES = {"dtype": "uint8", "scales": "channel"}


def lowered(job):
    return pipeline.emit(job.nominal(), "kernel", "stmt").decode()


@pytest.mark.parametrize(
    ("name", "text", "isa", "options"),
    [
        ("conv", "mb1ic512ih7oc2048kh1", "avx512", {}),
        ("conv", "mb1ic512ih7oc2048kh1", "avx512_vnni", BYTES),
        ("conv", "mb1ic512ih14oc512kh1", "avx2", {"dynamic": True}),
        ("conv", "mb1ic256ih14oc256kh3ph1", "avx512", {"algorithm": "winograd", "dynamic": True}),
        ("conv_backward_data", "mb1ic256ih14oc256kh3ph1", "avx2", {"algorithm": "winograd"}),
        ("gemm", "197x4096:4096x384", "avx512", {"constant_b": True}),
        ("gemm", "32x768:768x768", "avx512_bf16", {"constant_b": True, "dtype": "bfloat16"}),
    ],
)
def test_large_weights_are_prefetched_with_no_check_that_follows_the_sum(name, text, isa, options):
    statement = lowered(job_of(name, text, isa, **options)[1])
    assert re.search(r"prefetch\([wb]_buffer, [^\n]*\.s1\.", statement)  # It follows the sum.
    assert not re.search(r'assert[^\n]*"(block|iteration|first)", "ahead|for \(prefetch', statement)


@pytest.mark.parametrize(
    ("text", "options", "name"),
    [
        ("mb2ic144ih57oc24kh1", {"dynamic": True}, "x"),
        ("mb2ic23ih57oc160kh1", {"post": ["add"], "precision": "int16"}, r"[^wx]\w*"),
    ],
)
def test_a_1x1_layer_prefetches_its_widest_map(text, options, name):
    statement = lowered(job_of("conv", text, "avx2", **options)[1])
    assert re.search(rf"prefetch\({name}_buffer, [^\n]*\.s1\.", statement)
    assert not re.search(r'assert[^\n]*"(iteration|first)", "ahead|for \(prefetch', statement)
    check("conv", text, "avx2", **options)


@pytest.mark.parametrize("text", ["mb1ic256ih7oc48kh1", "mb2ic32id4ih14oc48kh3kd3ph1"])
def test_a_tile_has_room_for_one_image_and_plane(text):
    """Otherwise its sums are on the heap, and each prefetch makes LLVM store them."""
    _, job = job_of("conv", text, "avx2")
    sizes = set(re.findall(r"allocate accumulator\S*\[float32 \* (.*)\]", lowered(job)))
    tile = job.knobs.pixels * job.knobs.vectors * 8
    assert {math.prod(map(int, size.split("*"))) for size in sizes} == {tile}


def test_the_inner_loop_prefetches_into_l2_and_reads_nothing_there():
    _, job = job_of("conv", "mb1ic256ih7oc256kh1", "avx2")
    loops = [
        str(assembly.hottest(pipeline.emit(each, "kernel", "assembly").decode()))
        for each in (job, replace(job, knobs=replace(job.knobs, prefetch=False)))
    ]
    assert set(re.findall(r"prefetch\w+", loops[0])) == {"prefetcht1"}
    loads = [len(re.findall(r"^v.*\(%", loop, re.MULTILINE)) for loop in loops]
    assert "prefetch" not in loops[1] and loads[0] == loads[1] > 0


@pytest.mark.parametrize(
    ("name", "text", "knobs", "options"),
    [
        (
            "conv",
            "g2mb2ic22ih9iw23oc38kh3sh2ph1",
            ConvSchedule(5, 1, depth=7, unroll=3, rows=2, columns=2, copy_input=True),
            {},
        ),
        (
            "gemm",
            "23x67:67x41",
            GemmSchedule(5, 8, block_m=12, block_k=6, k_blocks=2, panels_k=2, unroll=3),
            {"constant_b": True},
        ),
    ],
)
def test_tiles_and_blocks_that_divide_nothing(name, text, knobs, options):
    check(name, text, schedule=replace(knobs, prefetch=True), **options)


def test_transformed_weights_in_bands_that_runs_do_not_divide():
    knobs = WinogradSchedule(1, 3, 4, 1, 16, columns=3, rows=3, transform_weights=True)
    error = check("conv", "mb2ic40ih9iw11oc35kh3ph1", schedule=replace(knobs, prefetch=True))
    assert error < 1e-5
