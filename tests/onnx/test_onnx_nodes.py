"""All of ONNX's node tests whose inputs and outputs are tensors of our types.

Each must pass unless it is listed here. `-k TopK` runs one operator's, and `-k count -s` prints how
many there are.
"""

import functools
import math
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from hlprims.onnx import UnsupportedError, compile

pytestmark = pytest.mark.outside

TYPES = ["FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "BOOL"]
TYPES += [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
REFUSED = {
    "adagrad|adam|momentum|nesterov|batchnorm.*training_mode": "training",
    "ai_onnx_ml": "ai.onnx.ml",
    "dequantizepacked_empty": "gguf:q2_k",
    "tfidfvectorizer": "strings",
    "image_decoder": "Decode the image",
}
"""The starts of the cases' names, and what the refusal must say."""
UNCOMPARED = {
    "bernoulli|training_dropout(?!_zero_ratio)": "they expect NumPy's random numbers",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "the overhang",
}
"""These must run, and do not count as passed."""


@functools.cache
def every_case():
    """The expanded ones only repeat a test with its operator spelled out."""
    with warnings.catch_warnings(action="ignore"):  # some overflow on purpose
        cases = load_model_tests(kind="node")
    return [case for case in cases if "expanded" not in case.name and has_our_types(case.model)]


def has_our_types(model):
    codes = (each.type.tensor_type.elem_type for each in [*model.graph.input, *model.graph.output])
    return all(onnx.TensorProto.DataType.Name(code) in TYPES for code in codes)


def listed(case, table):
    return next((why for start, why in table.items() if re.match(f"test_({start})", case.name)), "")


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def compare(found, expected, case):
    # ONNX rounds each step of a formula to the narrow types, and we round only its result.
    tolerances = {"bfloat16": (0.02, 0.01), "float16": (2e-3, 1e-3), "float32": (case.rtol, 1e-6)}
    if "float" in expected.dtype.name:
        rtol, atol = tolerances.get(expected.dtype.name, (case.rtol, case.atol))
        atol = atol if case.atol else 0  # Such a case is about small values.
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, atol)
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.fixture(autouse=True)
def compiled_here(monkeypatch):
    """The tests share the cores already, and new processes would take longer than the kernels."""
    monkeypatch.setattr("hlprims.graph.executable.FEW_KERNELS", math.inf)


def run(case):
    model = compile(case.model)
    for inputs, outputs in case.data_sets:
        feed = {i.name: np.asarray(array(a)) for i, a in zip(model.inputs, inputs, strict=True)}
        for found, expected in zip(model.run(feed), map(array, outputs), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if not listed(case, UNCOMPARED):
                compare(found, expected, case)


@pytest.mark.parametrize("operator", sorted({each.name for each in onnx.defs.get_all_schemas()}))
def test_node_tests(operator):
    failures = []
    for case in (case for case in every_case() if case.model.graph.node[-1].op_type == operator):
        try:
            if reason := listed(case, REFUSED):
                with pytest.raises(UnsupportedError, match=reason):
                    run(case)
            else:
                run(case)
        except (AssertionError, RuntimeError, ValueError) as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)


def test_the_manual_has_the_count():
    cases = every_case()
    refused, uncompared = (sum(bool(listed(c, t)) for c in cases) for t in (REFUSED, UNCOMPARED))
    passed = len(cases) - refused - uncompared
    print(f"{passed} of {len(cases)} pass, {refused} are refused, {uncompared} are not compared")
    assert passed >= 0.95 * len(cases)
    if onnx.__version__.startswith("1.24."):  # Another has other cases.
        manual = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
        assert f"{passed:,} of {len(cases):,}" in " ".join(manual.split())
