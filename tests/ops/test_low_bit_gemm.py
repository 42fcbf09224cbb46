"""The product by weights of a few bits."""

import numpy as np
import pytest
from support import check, inner_loops, job_of, runnable

import hlprims as hp
from hlprims.engine.recipe import Recipe
from hlprims.ops.low_bit_gemm.functions import low_bit_gemm

LONG_BLOCKS = {"block": "128", "zero_points": True}


def one_block(codes, scale):
    """Return a column of 16 codes of 4 bits."""
    packed = np.uint8(codes)[::2] | np.uint8(codes)[1::2] << 4
    return np.concatenate([packed.view(np.uint32), np.float32([scale]).view(np.uint32)])[None]


@pytest.mark.parametrize(
    ("isa", "rows", "options"),
    [
        ("generic", 1, {}),
        ("sse41", 7, {"bits": "2", "block": "48"}),
        ("avx2", 1, LONG_BLOCKS),
        ("avx512_vnni", 13, {"bits": "8"}),
    ],
)
def test_rounded_rows_are_exact(isa, rows, options):
    check("low_bit_gemm", f"{rows}x136:136x21", isa, round_a=True, **options)


def test_the_largest_products_do_not_saturate():
    problem, job = job_of("low_bit_gemm", "1x136:136x21", "avx2", **LONG_BLOCKS, round_a=True)
    blocks = np.tile(np.uint32([*[2**32 - 1] * 16, *np.float32([1, 0]).view(np.uint32)]), (21, 2))
    plan = hp.Plan(Recipe("low_bit_gemm", problem), {}, runnable(job))
    for end in (127, -127):
        assert np.all(plan(np.full((1, 136), end, np.float32), blocks) == 136 * 15 * end)


@pytest.mark.parametrize(("rows", "bits"), [(1, "2"), (1, "8"), (13, "4")])
def test_float_rows_are_exact(rows, bits):
    check("low_bit_gemm", f"{rows}x40:40x70", bits=bits, zero_points=bits == "8", post=["add"])


def test_a_row_is_rounded_by_itself():
    a, blocks = np.zeros((5, 16), np.float32), one_block(range(16), 0.5)
    a[:4, 15], a[0, 0] = [127, 127e-30, np.nan, np.inf], 2.5
    y = low_bit_gemm(a, blocks, bits=4, block=16, rounds_a=True).ravel()
    np.testing.assert_allclose(y[[0, 1, 4]], [127 * 3.5 - 2 * 4, 127e-30 * 3.5, 0], 1e-6)
    assert not np.isfinite(y[2:4]).any()


@pytest.mark.parametrize("isa", ["avx2", "avx512_vnni"])
def test_a_single_row_stays_in_registers(isa):
    loops = inner_loops("low_bit_gemm", "1x256:256x128", isa, round_a=True)
    assert loops and not any(loop.spills for loop in loops)
