"""Seeded random graphs against ONNX Runtime, and damaged ones. `SEEDS=0:500` draws more."""

import contextlib
import os
import random
import resource

import pytest
from fences import fence_blocks
from numpy.linalg import norm
from onnx import helper
from onnx_models import agree, classifier, quantized, reference
from random_graphs import Drawing

from hlprims.graph.planner import Planner
from hlprims.onnx import compile
from hlprims.onnx.source import OnnxSource

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:4").split(":")))


@pytest.fixture(autouse=True)
def fenced(monkeypatch):
    fence_blocks(monkeypatch)


def drawn(seed, count, free=False):
    drawing = Drawing(seed, free)
    model = drawing.draw(count)
    print(*map(helper.printable_node, model.graph.node), drawing.shapes, sep="\n")
    return model, drawing.samples


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed):
    model, samples = drawn(seed, 9, free=seed % 3 == 2)
    dtype, tolerance = ("bfloat16", 0.1) if seed % 8 == 7 else ("float32", 1e-4)
    compiled = compile(model, dtype=dtype)
    for inputs in samples:
        agree(compiled, model, tolerance, **inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_in_int8_is_no_further_from_the_float_one(seed, tmp_path):
    model, samples = drawn(-1 - seed, 6, free=seed % 5 == 4)
    small = quantized(model, samples, tmp_path, ["QUInt8", "QInt8"][seed % 2], seed % 3 > 0)
    compiled = compile(small)
    for inputs in samples:
        results = compiled.run(inputs), reference(small, inputs), reference(model, inputs)
        for ours, theirs, true in zip(*results, strict=True):
            assert ours.shape == true.shape
            # Among a few numbers, one that rounds the other way can outweigh the rest.
            allowed = 1.5 * norm(theirs - true) + 0.02 * abs(true).max()
            assert norm(ours - true) <= allowed


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_graph_is_planned_or_refused(seed):
    rng, before = random.Random(seed), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = Drawing(seed).draw(6) if seed % 4 else classifier()
    data, tensors = (
        model.SerializeToString(),
        [t.raw_data for t in model.graph.initializer if t.data_type == 1],
    )
    weights = {at for raw in tensors for at in range(data.index(raw), data.index(raw) + len(raw))}
    places = sorted(set(range(len(data))) - weights)
    for _ in range(150):
        damaged = bytearray(data)
        for place in rng.sample(places, rng.randint(1, 2)):
            damaged[place] = rng.choice([0, 1, 2, 127, 255, damaged[place] ^ 1, rng.randrange(256)])
        with contextlib.suppress(ValueError, FileNotFoundError):
            source = OnnxSource(damaged)
            planner = Planner(source, source.inputs, "float32", "auto", {})
            if all(each.is_fixed() for each in source.inputs) and not source.settings:
                planner.program(planner.sketch([each.shape for each in source.inputs]))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 4 << 20
