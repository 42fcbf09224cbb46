"""Kernels cut their work by the count of threads, and no bit of a result depends on it."""

import ctypes

import numpy as np
import pytest
from support import trial_of

from hlprims.engine import arrays, binding, memory
from hlprims.engine.program import Block, Call, Operand, Program
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native
from hlprims.schedules import WinogradSchedule

DIRECT = {"algorithm": "direct"}
SHARED = WinogradSchedule(4, 4, 4, 2, depth=32, columns=8, rows=5, shared=True, fallback=True)
CASES = [
    ("conv", "mb1ic256ih7oc256kh1", DIRECT),
    ("conv", "mb1ic64ih37oc40kh3ph1", DIRECT | {"dynamic": True, "post": ["tanh"]}),
    ("conv", "mb1ic128ih13oc256kh1", DIRECT | {"dtype": "uint8"}),
    ("conv", "mb1g256ic256ih21oc256kh3ph1", {}),
    ("conv", "mb1ic40ih49oc64kh3ph1", {"schedule": WinogradSchedule(4, 4, 4, 2, columns=13)}),
    ("conv", "mb1ic288ih33iw29oc288kh3ph1", {"schedule": SHARED, "dynamic": True}),
    ("gemm", "197x200:200x260", {}),
    ("gemm", "1x512:512x4096", {}),
    ("quantize", "1x150001", {"find_range": True}),
    ("attention", "1x2x600x16:1x2x40x16", {}),
    ("layer_norm", "1x197x384", {}),
    ("max_pool", "mb1ic64ih112kh3sh2ph1", {}),
]
BUSY = 18
"""Every parallel loop of those has so many tasks, given the threads, even in a last band."""

Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Start = ctypes.CFUNCTYPE(None, Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def bits(trial):
    trial.poison()
    trial.run()
    return b"".join(arrays.storage_of(output).tobytes() for output in trial.outputs)


def loops_of_one_member(run, member):
    """Count the parallel loops in a team of 64, of which only one member turns up.

    It does all of a loop in which it has a share, and otherwise none.
    """
    loops = []
    start = Start(lambda work, data, *_: loops.append(work(data)))
    number = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: member)
    _native.lend_team(*(ctypes.cast(f, ctypes.c_void_p).value for f in (start, number)), 64)
    try:
        run()
    finally:
        _native.lend_team(0, 0, 0)
    return len(loops)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text", "options"), CASES)
def test_many_threads_find_work_and_give_the_same_bits(name, text, options, threads):
    trial, rng = trial_of(name, text, **options), np.random.default_rng(0)
    threads(64)
    trial.check()
    # Sums of these numbers round, so that any change in their order shows.
    for array, tensor in zip(trial.inputs, trial.plan._inputs, strict=True):
        if tensor.dtype == "float32" and "scale" not in tensor.name:
            memory.assign(array, rng.standard_normal(tensor.shape))
    found = []
    assert loops_of_one_member(lambda: found.append(bits(trial)), BUSY - 1)
    for count in (1, 2, 3, 16, 64):
        threads(count)
        assert bits(trial) == found[0], count


def test_the_executor_shares_out_a_large_move(threads):
    source = np.arange(150_001, dtype=np.float32)
    tensor, target = Tensor("x", source.shape), np.full(len(source) + 1, -1, np.float32)
    ends = [Operand(Block(tensor.span, slot), 0, tensor) for slot in range(2)]
    move, _ = binding.linked(Program([tensor], ends[1:], [Call("move", ends)]))
    threads(64)
    assert loops_of_one_member(lambda: move.run(source, target[:-1]), BUSY - 1) == 1
    np.testing.assert_array_equal(target, [*source, -1])
