"""The target with bfloat16's dot product: where it is the default, and its real code."""

import ctypes
import subprocess
from dataclasses import replace

import pytest
from programs import run
from support import bf16_emulator, job_of, needs

from hlprims.bundles import tables, toolchain
from hlprims.engine.recipe import Recipe
from hlprims.generators import pipeline
from hlprims.measure.trial import Trial
from hlprims.runtime import cpu, linker

SAPPHIRE_RAPIDS = cpu.ISAS["avx512_bf16"]
ZEN_4 = SAPPHIRE_RAPIDS | {"amd"}
EVERY = cpu.isas_of("x86_64")
CHOICES = [
    (ZEN_4, EVERY, "", "avx512_bf16"),
    (ZEN_4, EVERY, "avx512", "avx512"),
    (SAPPHIRE_RAPIDS, EVERY, "", "avx512_vnni"),
    (SAPPHIRE_RAPIDS, EVERY, "avx512_bf16", "avx512_bf16"),
    (SAPPHIRE_RAPIDS, ("avx512", "avx512_bf16"), "", "avx512"),
    (SAPPHIRE_RAPIDS, ("avx2", "avx512_bf16"), "", "avx512_bf16"),
    (cpu.ISAS["avx2"] | {"amd"}, EVERY, "avx512_bf16", "avx2"),
]


@pytest.mark.parametrize(("features", "built", "cap", "chosen"), CHOICES)
def test_python_and_c_take_it_only_where_it_wins(
    features, built, cap, chosen, monkeypatch, tmp_path
):
    monkeypatch.setattr(cpu, "FEATURES", features)
    monkeypatch.setenv("HLPRIMS_MAX_ISA", cap)
    assert cpu.best_isa(built) == chosen

    words = tables.braces(tables.braces(*cpu.feature_words(features)))
    (tmp_path / "main.c").write_text(f"""
        #include "bundle.h"
        #include <stdio.h>
        {tables.preamble(built, {})}
        hlp_features hlp_cpu_features(void) {{ return (hlp_features){words}; }}
        int hlp_own_pool(void *call, hlp_task task, int first, int count, uint8_t *closure) {{}}
        int hlp_fail(hlp_call *call, int code, const char *format, ...) {{}}
        int hlp_get_threads(void) {{}}
        void hlp_set_threads(int count) {{}}
        int main(void) {{ fputs(hlp_target_name(), stdout); }}""")
    sources = [tmp_path / "main.c", toolchain.TEMPLATES / "bundle.c"]
    includes = [f"-I{toolchain.TEMPLATES}", f"-I{toolchain._RUNTIME}"]
    run("cc", "-pthread", *includes, *sources, "-o", tmp_path / "main")
    assert run(tmp_path / "main") == chosen


def test_it_can_be_named_where_it_loses(monkeypatch):
    monkeypatch.setattr(cpu, "FEATURES", SAPPHIRE_RAPIDS)
    assert (cpu.choose_isa(None), cpu.choose_isa("avx512_bf16")) == ("avx512_vnni", "avx512_bf16")


def test_the_vendor_agrees_with_the_kernel():
    with open("/proc/cpuinfo") as file:
        assert ("amd" in cpu.FEATURES) == ("AuthenticAMD" in file.read())


RAGGED = [
    ("gemm", "19x67:67x70", {}),
    ("gemm", "19x67:67x70", {"dynamic": True}),
    ("gemm", "1x333:333x1", {}),
    ("gemm", "40x333:333x1", {"dynamic": True}),
    ("gemm", "3x67:67x50", {"transposed": "b"}),
    ("conv", "mb1ic19ih9oc33kh3ph1", {"algorithm": "direct"}),
]
SKYLAKE_AND_BF16 = (
    "generic64+avx512f+avx512bw+avx512cd+avx512dq+avx512vl+avx512_bf16"
    "+fma+f16c+bmi+bmi2+lzcnt+movbe+popcnt"
)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text", "options"), RAGGED)
def test_the_real_code_is_right_when_emulated(name, text, options, monkeypatch, capfd, tmp_path):
    """Every dot product is made to trap, so this runs the emulator on a CPU that needs none."""
    problem, job = job_of(name, text, "avx512_bf16", dtype="bfloat16", **options)
    emit = pipeline.emit
    code = emit(job.nominal(), "kernel", "assembly")
    assert "emulated" not in "".join(capfd.readouterr()), "Halide multiplies a number at a time"

    needs("avx512")
    if "avx512_vnni" not in cpu.usable_isas():
        command = ["as", f"-march={SKYLAKE_AND_BF16}", "-o", tmp_path / "kernel.o"]
        if newer := subprocess.run(command, input=code, capture_output=True, check=False).stderr:
            pytest.skip(f"this CPU lacks more than BF16: {newer.decode().splitlines()[-1]}")

    def trapping(job, name):
        code = emit(job, name, "assembly")
        return linker.assemble(code.replace(b"\tvdpbf16ps", b"\tud2\n\tvdpbf16ps"))

    monkeypatch.setattr(pipeline, "emit", trapping)
    count = ctypes.c_long.in_dll(bf16_emulator(), "emulated")
    before = count.value
    Trial(Recipe(name, problem), replace(job, digest="trapping")).check()
    assert count.value - before >= problem.flops // 2 // 32 // 2
