"""What can be known of Arm's kernels without running them."""

import re
import subprocess

import pytest
from programs import tool
from support import job_of

import hlprims as hp
from hlprims.cli import main
from hlprims.generators import assembly, pipeline
from hlprims.generators.lanes import by_lane
from hlprims.runtime import cpu

pytestmark = pytest.mark.arm

PIPES = {"neoverse-n1": 2, "neoverse-v1": 4}
"""Each takes one `fmla` or `sdot` in a cycle."""
BYTES = {"dtype": "uint8", "scales": "channel"}
LAYERS = [
    ("conv", "ic128ih28oc128kh3ph1", "fmla", {"algorithm": "direct"}),
    ("conv", "ic1024ih14oc256kh1", "fmla", {}),
    ("conv", "ic64ih56oc64kh3ph1", "fmla", {"algorithm": "winograd"}),
    ("gemm", "197x768:768x3072", "fmla", {"constant_b": True}),
    ("conv", "ic128ih28oc128kh3ph1", "sdot", BYTES),
    ("conv", "ic256ih56oc64kh1", "sdot", BYTES),
    ("gemm", "197x768:768x3072", "sdot", {"constant_b": True, **BYTES}),
]


def cycles(loop, core):
    """Return those of an iteration, by LLVM's model of the core, with all its data in L1."""
    command = [tool("llvm-mca-19"), "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
    done = subprocess.run(command, input=str(loop), capture_output=True, text=True, check=True)
    return int(re.search(r"Total Cycles: +(\d+)", done.stdout)[1]) / 100


@pytest.mark.parametrize(("name", "text", "product", "options"), LAYERS, ids=str)
def test_an_inner_loop_keeps_the_pipes_busy(name, text, product, options):
    _, job = job_of(name, text, "neon_dot", **options)
    code = pipeline.emit(job.nominal(), "kernel", "assembly").decode()
    loop = assembly.hottest(code)
    assert (loop.spills, loop.stores, loop.widths) == (0, 0, {128})
    assert loop.multiplies == loop.matching(rf"^{product} .*\[\d\]$")
    assert "pldl1strm" not in code and ("pldl2keep" in code or not job.knobs.prefetch)
    shares = {core: loop.fmas / pipes / cycles(loop, core) for core, pipes in PIPES.items()}
    assert min(shares.values()) >= 0.85, shares


@pytest.mark.parametrize("rows", [1, 64])
def test_four_bit_weights_are_multiplied_as_bytes(rows):
    _, job = job_of("low_bit_gemm", f"{rows}x896:896x896", "neon_dot", bits="4", round_a=True)
    loop = assembly.hottest(pipeline.emit(job.nominal(), "kernel", "assembly").decode())
    assert not loop.spills and len(loop.matching("^sdot")) >= 32


def test_a_pack_is_one_lane_or_a_whole_vector():
    layers = (f"ic1000oc{outputs}ih69kh5ph2" for outputs in (2, 3, 18))
    assert [job_of("conv", text, "neon", None, "direct")[1].knobs.pack for text in layers] == [
        1,
        4,
        1,
    ]


def test_without_sdot_each_term_of_a_pair_is_one_instruction():
    _, job = job_of("gemm", "128x384:384x384", "neon", constant_b=True, dtype="uint8")
    loop = assembly.hottest(pipeline.emit(job.nominal(), "kernel", "assembly").decode())
    assert not loop.spills and len(loop.multiplies) == len(loop.matching("^smlal")) > 16


@pytest.mark.parametrize(
    ("isa", "precision", "rounded_to", "served_by"),
    [
        ("neon", "int8", "", "neon"),
        ("neon_dot", "int16", "", "neon"),
        ("neon_dot", "int8", "int8", "neon_dot"),
        ("avx2", "int16", "int16", "avx2"),
    ],
)
def test_a_precision_that_gains_nothing_is_float32(isa, precision, rounded_to, served_by):
    problem, job = job_of("gemm", "64x64:64x64", isa, precision=precision, constant_b=True)
    assert (job.problem.rounded_to, job.target.name) == (rounded_to, served_by)
    assert job.resized(problem).inputs == job.inputs


def test_explain_shows_a_loop_that_cannot_run(capsys):
    assert main(["explain", "gemm", "24x32:32x32", "--isa", "neon", "--show", "inner_loop"]) == 0
    printed = capsys.readouterr().out
    assert "neither checked nor timed" in printed and "fmla v" in printed
    assert main(["explain", "conv", "ic8oc8ih4kh1", "--isa", "neon", "--schedule", "source"]) == 2
    assert "neon has no source kernels" in capsys.readouterr().err
    with pytest.raises(ValueError, match="it is for aarch64, and this machine is x86_64"):
        hp.reorder([[[1.0]]], "plain", isa="neon")


LOAD, PRODUCT = "\tld1r\t{ v9.4s }, [x0]", "\tsdot\tv1.4s, v9.16b, v2.16b"


@pytest.mark.parametrize(
    ("after", "is_rewritten"),
    [
        (["\tret"], True),
        (["\tldp\tq8, q9, [x1]", "\tstr\tq9, [x2]", "\tret"], True),
        (["\tb.ne\t.LBB0_1", "\tstr\tq19, [x2]", "\tret"], True),
        (["\tstr\tq9, [x2]", "\tret"], False),
        (["\tadd\tv9.4s, v9.4s, v1.4s", "\tret"], False),
        (["\tmov\tv9.s[1], w0", "\tret"], False),
        (["\tfmla\tv9.4s, v1.4s, v2.4s", "\tret"], False),
        (["\tcbz\tx1, .LBB0_2", "\tret", ".LBB0_2:", "\tstr\tq9, [x2]", "\tret"], False),
        ([".LBB0_2:", PRODUCT, "\tret"], False),
        (["\tbr\tx3"], False),
    ],
)
def test_a_broadcast_becomes_a_lane_only_if_nothing_else_reads_it(after, is_rewritten):
    start = ["\tldr\ts9, [x0]", "\tsdot\tv1.4s, v2.16b, v9.4b[0]"]
    expected = [".LBB0_1:", *(start if is_rewritten else [LOAD, PRODUCT]), *after]
    assert by_lane("\n".join([".LBB0_1:", LOAD, PRODUCT, *after])) == "\n".join(expected)


def test_the_tuning_log_tells_arm_cpus_apart():
    def cpuinfo(*parts):
        cores = (f"processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {p}\n\n" for p in parts)
        return "".join(cores)

    assert cpu.model_in(cpuinfo("0xd0c", "0xd0c")) == "Arm (implementer 0x41, part 0xd0c)"
    kinds = [("0xd05",), ("0xd0b",), ("0xd05", "0xd0b")]
    assert len({cpu.model_in(cpuinfo(*parts)) for parts in kinds}) == len(kinds)
