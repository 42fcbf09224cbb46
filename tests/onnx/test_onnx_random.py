"""Seeded random graphs against ONNX Runtime, and damaged ones. `SEEDS=0:500` draws more."""

import contextlib
import os
import random
import resource

import numpy as np
import pytest
from fences import fence_blocks
from numpy.linalg import norm
from onnx import printer
from onnx_models import agree, classifier, quantized, reference
from random_graphs import Drawing
from support import BEST

import hlprims as hp
from hlprims.graph.planner import Planner
from hlprims.onnx import compile
from hlprims.onnx.source import OnnxSource

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:4").split(":")))
TYPES = [("float32", 1e-4), ("float32", 1e-4), ("int16", 3e-3), ("bfloat16", 0.1)]
TYPES += [("float32", 1e-4), ("int8", 0.1), ("float32", 1e-4)]
"""Each with its error, as a share of the largest result."""


@pytest.fixture(autouse=True)
def fenced(monkeypatch):
    fence_blocks(monkeypatch)


def drawn(seed, count, free=False, control=True):
    drawing = Drawing(seed, free)
    model = drawing.draw(count, control)
    print(*map(printer.to_text, model.graph.node), drawing.shapes, sep="\n")
    return model, drawing.samples


def empty_batch(model, sample):
    """Return it if ONNX Runtime takes it, and answers with nothing."""
    inputs = {"x": sample["x"][:0]}
    with contextlib.suppress(Exception):  # It has a kind for each operator's complaint.
        if not any(result.size for result in reference(model, inputs)):
            return [inputs]
    return []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed, threads):
    model, samples = drawn(seed, 8, free=seed % 2)
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        samples += empty_batch(model, samples[0])
    dtype, tolerance = TYPES[seed % len(TYPES)]
    compiled = compile(model, dtype=dtype)
    for inputs in samples:
        threads(1)
        agree(compiled, model, tolerance, **inputs)
        alone = compiled.run(inputs)
        threads(2 + seed % 5)
        np.testing.assert_equal(compiled.run(inputs), alone)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_random_graph_as_a_bundle(seed, tmp_path, monkeypatch):
    monkeypatch.undo()
    model, samples = drawn(seed + 0.5, 4, free=seed % 8 == 0)
    sizes = zip(*(sample["x"].shape for sample in samples), strict=True)
    shape = [range(min(each), max(each) + 1) if len(set(each)) > 1 else each[0] for each in sizes]
    bundle = hp.load(hp.build(compile(model, {"x": shape}), tmp_path / "net", targets=[BEST]))
    for inputs in samples:
        agree(bundle, model, 1e-4, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_random_graph_that_we_calibrate(seed):
    model, samples = drawn(seed + 0.25, 5, free=seed % 4 == 2)
    compiled = compile(model, dtype="int8", calibration=samples)
    for found, true in zip(compiled.run(samples[0]), reference(model, samples[0]), strict=True):
        assert found.shape == true.shape
        assert norm(found - true) <= 0.1 * norm(true) + 0.05


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_in_int8_is_no_further_from_the_float_one(seed, tmp_path):
    model, samples = drawn(-1 - seed, 6, free=seed % 5 == 4, control=False)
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
