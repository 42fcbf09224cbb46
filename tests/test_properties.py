"""Random problems, targets and knobs, on arrays that lie against unreadable pages.

`make soak` runs many more examples, from a new seed each time.
"""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from strategies import other_knobs, problems

import hlprims as hp
from hlprims import arrays
from hlprims.measure.trial import Trial, job_for
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.tensor import CHANNEL_BLOCKS, round_up
from hlprims.registry import PRIMITIVES
from hlprims.registry.recipe import Recipe
from hlprims.runtime import cpu

CANARY = 0xA5
PAGE = mmap.PAGESIZE
mprotect = ctypes.CDLL(None).mprotect


class Fenced:
    """An array between two unreadable pages, `gap` elements after the first or before the last."""

    def __init__(self, tensor, gap, at_end):
        gap *= tensor.numpy_dtype.itemsize
        inside = round_up(tensor.nbytes + gap, PAGE)
        memory = np.frombuffer(mmap.mmap(-1, inside + 2 * PAGE), np.uint8)
        memory[:] = CANARY
        for fence in (memory, memory[-PAGE:]):
            assert mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(PAGE), 0) == 0
        start = PAGE + (inside - gap - tensor.nbytes if at_end else gap)
        self.margins = memory[PAGE:start], memory[start + tensor.nbytes : -PAGE]
        shape, strides = arrays.geometry(tensor)
        data = np.ndarray(shape, tensor.numpy_dtype, memory, start, strides)
        self.array = hp.Blocked(data, tensor.shape[1]) if tensor.layout in CHANNEL_BLOCKS else data

    def untouched(self):
        return all((margin == CANARY).all() for margin in self.margins)


def passed(trial):
    return [
        t for t in trial.problem.inputs if t.name not in (*trial.primitive.weights, PREVIOUS_OUT)
    ]


def check_on(trial, inputs, outputs):
    for array, tensor in zip(inputs, passed(trial), strict=True):
        arrays.assign(array, trial.arrays[tensor.name])
    trial.outputs = outputs
    trial.run = lambda: trial.plan(*inputs, out=tuple(outputs) if len(outputs) > 1 else outputs[0])
    trial.check()


def scattered(tensor):
    """Return an array that runs backwards along every axis, over every other element."""
    spread = np.zeros([2 * size for size in tensor.shape], tensor.numpy_dtype)
    return spread[(slice(None, None, -2),) * spread.ndim]


def bits_on(trial, threads):
    """Run on numbers whose sums round, so that any change in their order shows."""
    rng = np.random.default_rng(1)
    for array, tensor in zip(trial.inputs, passed(trial), strict=True):
        if tensor.numpy_dtype.kind not in "iu" and not tensor.casts:
            arrays.assign(array, rng.standard_normal(tensor.shape))
    outputs = [arrays.allocator(tensor)() for tensor in trial.problem.outputs]
    for output in outputs:
        arrays.storage_of(output).fill(0)
    hp.set_num_threads(threads)
    trial.plan(*trial.inputs, out=tuple(outputs) if len(outputs) > 1 else outputs[0])
    return b"".join(arrays.storage_of(output).tobytes() for output in outputs)


@pytest.mark.parametrize("name", PRIMITIVES)
@given(data=st.data())
def test_right_in_bounds_and_the_same_on_any_threads(name, threads, data):
    problem, algorithm = data.draw(problems(name))
    recipe = Recipe(name, problem, algorithm, data.draw(st.sampled_from(cpu.usable_isas()[::-1])))
    job = job_for(recipe)
    job = replace(job, knobs=data.draw(other_knobs(job)))
    note(f"{job} {job.knobs}")
    trial = Trial(recipe, job)

    assert len({bits_on(trial, count) for count in (1, 2, 3, 8)}) == 1
    threads(2)
    for gap, at_end in [(0, False), *((gap, True) for gap in range(16))]:
        inputs = [Fenced(tensor, gap, at_end) for tensor in passed(trial)]
        outputs = [Fenced(tensor, gap, at_end) for tensor in problem.outputs]
        check_on(trial, [fenced.array for fenced in inputs], [fenced.array for fenced in outputs])
        assert all(fenced.untouched() for fenced in inputs + outputs)
    check_on(trial, list(map(scattered, passed(trial))), list(map(scattered, problem.outputs)))
