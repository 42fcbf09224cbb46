import numpy as np
import pytest
from support import X86, check, inner_loops, integers, nans, trial_of

import hlprims as hp
from hlprims.schedules import GemmSchedule

equal = np.testing.assert_array_equal


@pytest.mark.parametrize("isa", X86)
@pytest.mark.parametrize("schedule", [None, "source"])
def test_every_target(isa, schedule):
    check("blocked_gemm", "64x96:96x128", isa, schedule=schedule, alpha="2", beta="-1")


@pytest.mark.parametrize(
    ("blocks", "dtype"),
    [("5x7x3", "float32"), ("24", "float64"), ("16x6x8", "int16"), ("8x3x5", "int16")],
)
def test_any_blocks_and_types(blocks, dtype):
    check("blocked_gemm", "48x45:45x40", blocks=blocks, dtype=dtype)


@pytest.mark.parametrize(("order", "panels_k"), [("IJK", 2), ("JKI", 1), ("KIJ", 3)])
def test_no_knob_needs_to_divide_the_counts(order, panels_k):
    knobs = GemmSchedule(2, 4, 8, 4, 3, 2, 3, panels_k, 2, order, copy_a=order == "JKI")
    check("blocked_gemm", "60x33:33x35", blocks="12x5x3", schedule=knobs, beta="1")


@pytest.mark.parametrize(("m", "order"), [(96, "JKI"), (544, "KIJ")])
def test_a_long_k_is_taken_in_runs(m, order):
    trial = trial_of("blocked_gemm", f"{m}x1120:1120x96", "avx2")
    assert trial.job.knobs.order == order
    trial.check()


def test_one_kernel_serves_all_counts():
    plan = trial_of("blocked_gemm", "64x64:64x64", blocks="16x4x8", dynamic=True).plan
    for m, k, n in [(16, 8, 4), (48, 200, 20)]:
        a, b = integers(m, k), integers(k, n, seed=1)
        y = plan(hp.to_blocks(a, "a", (16, 8)), hp.to_blocks(b, "b", (8, 4)))
        equal(hp.from_blocks(y, "c"), a @ b)


def test_beta_zero_ignores_c():
    ones = np.ones((2, 2, 4, 4), np.float32)
    equal(hp.blocked_gemm(ones, ones, nans(2, 2, 4, 4)), 8 * ones)


def test_a_last_work_item_may_be_short():
    a, b = np.ones((1, 5, 1, 4), np.float32), np.ones((1, 5, 4, 1), np.float32)
    c = np.full((1, 1, 4, 4), 100, np.float32)
    hp.blocked_gemm(a, b, c, beta=1, out=c, schedule=GemmSchedule(4, 4, block_k=1, k_blocks=2))
    equal(c, np.full(c.shape, 105))


def test_blocks_are_stored_as_libxsmm_stores_them():
    matrix = np.arange(24.0).reshape(4, 6)
    a, b, c = (hp.to_blocks(matrix, role, (2, 3)) for role in "abc")
    for row, column in np.ndindex(matrix.shape):
        (down, r), (across, s) = divmod(row, 2), divmod(column, 3)
        assert a[down, across, s, r] == b[across, down, s, r] == matrix[row, column]
    equal(c, b)


def test_matrices_need_not_fill_their_blocks():
    a, b = integers(21, 10), integers(10, 7, seed=1)
    blocks = hp.to_blocks(a, "a", 8), hp.to_blocks(b, "b", 8)
    equal(hp.from_blocks(blocks[0], "a", a.shape), a)
    equal(hp.from_blocks(hp.blocked_gemm(*blocks), "c", (21, 7)), a @ b)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (hp.blocked_gemm, (integers(4, 4), integers(4, 4)), "hp.to_blocks makes them"),
        (hp.blocked_gemm, (integers(1, 2, 4, 4), integers(1, 1, 4, 8)), "must have shapes"),
        (hp.blocked_gemm, (*[integers(1, 1, 4, 4)] * 2, integers(4, 4)), "c must have shape"),
        (hp.to_blocks, (integers(4, 4), "y", 2), "role must be one of"),
        (hp.to_blocks, (integers(4, 4), "a", 0), "block must be at least 1"),
        (hp.to_blocks, (integers(4, 4), "a", 2**20), "too large"),
        (hp.to_blocks, (integers(4), "a", 2), "two axes"),
        (hp.from_blocks, (integers(1, 1, 2, 2), "c", (3, 2)), "hold only"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_the_inner_loop_works_out_no_addresses():
    loop = inner_loops("blocked_gemm", "256x256:256x256", "avx512")[0]
    assert (loop.widths, loop.spills) == ({512}, 0)
    assert len(loop.instructions) < 2 * len(loop.multiplies)
