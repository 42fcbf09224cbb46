"""No kernel holds an instruction that only AMD's CPUs have."""

import ctypes
import itertools
import re

import pytest
from programs import run, tool
from support import job_of, needs

from hlprims.generators import pipeline, sse4a
from hlprims.runtime import linker

FIELDS = [(first, end - first) for first, end in itertools.combinations(range(0, 65, 8), 2)]
A, B = 0x8877665544332211, 0xF0E0D0C0B0A09080


def test_each_shuffle_does_what_its_instruction_would(tmp_path):
    needs("avx2")
    cases = {}
    for first, bits in FIELDS:
        mask, field = (1 << bits) - 1, f"${first}, ${bits % 64}"
        cases[f"extrq\t{field}, %xmm0"] = A >> first & mask
        for source, value in [("%xmm0", A), ("%xmm1", B)]:
            inserted = A & ~(mask << first) | (value & mask) << first
            cases[f"insertq\t{field}, {source}, %xmm0"] = inserted
    text = "".join(
        f".globl f{i}\nf{i}: vmovq %rdi, %xmm0; vmovq %rsi, %xmm1\n"
        f"\t{line}\nvmovq %xmm0, %rax; ret\n"
        for i, line in enumerate(cases)
    )
    (tmp_path / "f.so").write_bytes(linker.link(linker.assemble(sse4a.removed(text).encode())))
    library, word = ctypes.CDLL(tmp_path / "f.so"), ctypes.c_uint64
    for i, (line, expected) in enumerate(cases.items()):
        assert ctypes.CFUNCTYPE(word, word, word)((f"f{i}", library))(A, B) == expected, line


def test_one_that_is_no_shuffle_is_refused():
    with pytest.raises(RuntimeError, match="uses extrq, which only AMD"):
        sse4a.removed("\textrq\t%xmm1, %xmm0\n")


@pytest.mark.parametrize(
    ("name", "text", "dtype"),
    [
        ("conv", "mb1ic53oc53ih15kh1", "uint8"),
        ("conv_backward_data", "mb1ic44oc30ih79kh3sh2ph1", "bfloat16"),
    ],
)
def test_the_object_file_has_none(name, text, dtype, tmp_path):
    options = {"scales": "channel", "post": ["quantize(3)"]} if dtype == "uint8" else {}
    job = job_of(name, text, "avx512_bf16", layout="plain", dtype=dtype, **options)[1].nominal()
    as_it_came = pipeline._output(pipeline.scheduled(job).module("kernel"), "assembly")
    assert re.search(rb"\t(extrq|insertq)", as_it_came)

    (tmp_path / "kernel.so").write_bytes(linker.link(pipeline.emit(job, "kernel")))
    code = run(tool("objdump"), "--disassemble", tmp_path / "kernel.so")
    assert re.search("vpdpbusd|vdpbf16ps", code) and not re.search(
        "extrq |insertq ", code.replace("vpextrq", "")
    )
