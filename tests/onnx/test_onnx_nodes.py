"""Every one of ONNX's node tests whose operators we claim, through `hlprims.onnx`."""

import functools
import json
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from hlprims.onnx import UnsupportedError, compile
from hlprims.onnx.operators import OPERATORS

pytestmark = pytest.mark.outside

UNCLAIMED = {
    "a type that we lack": r"inputs and outputs may be|no kernels for|not a tensor|Sequence",
    "a form that we lack": r"training mode|softcap|first 1 of its outputs|"
    r"tf_crop_and_resize|its reduction|its mode is 'max'|to a power|diagonal|peepholes|"
    r"own activations|with (clip|activation_\w+)|depends on the values",
}
"""Any other refusal fails its test."""
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
TESTS = Path(__file__).parents[1]
PASSED = json.loads((TESTS / "data/onnx_node_tests.json").read_text())
"""By operator, of the cases in onnx 1.24. A later onnx has more."""


@functools.cache
def every_case():
    """The expanded ones repeat a test with its operator spelled out."""
    with warnings.catch_warnings(action="ignore"):  # some overflow on purpose
        return [case for case in load_model_tests(kind="node") if "expanded" not in case.name]


def cases_of(operator):
    return [c for c in every_case() if [node.op_type for node in c.model.graph.node] == [operator]]


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run(case):
    model = compile(case.model)
    for inputs, outputs in case.data_sets:
        results = model.run({i.name: array(a) for i, a in zip(model.inputs, inputs, strict=True)})
        for found, expected in zip(results, map(array, outputs), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case.name
            if expected.dtype.name == "bfloat16":  # ONNX rounds each step of a formula.
                np.testing.assert_allclose(
                    found.astype(float), expected.astype(float), 0.02, 0.01, err_msg=case.name
                )
            elif expected.dtype == np.float32:
                np.testing.assert_allclose(found, expected, case.rtol, 1e-6, err_msg=case.name)
            else:
                np.testing.assert_array_equal(found, expected, case.name)


@pytest.mark.parametrize("operator", list(filter(onnx.defs.has, OPERATORS)))
def test_node_tests(operator, record_property):
    counts = dict.fromkeys(["passed", *UNCLAIMED], 0)
    for case in (case for case in cases_of(operator) if case.name != DISPUTED):
        try:
            run(case)
        except UnsupportedError as error:
            reason = next(
                (k for k, pattern in UNCLAIMED.items() if re.search(pattern, str(error))), ""
            )
            assert reason, f"{case.name}: {error}"
            counts[reason] += 1
        else:
            counts["passed"] += 1
    for reason, count in counts.items():
        record_property(reason, count)
    assert counts["passed"] >= PASSED[operator] > 0


def test_the_manual_has_the_count():
    assert f" {sum(PASSED.values())} pass." in (TESTS.parent / "docs/onnx.md").read_text()
