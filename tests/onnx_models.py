"""Small ONNX models from text, and ONNX Runtime's answers to them."""

from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnxruntime import quantization

import hlprims.onnx


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def parsed(signature, body, opset=17, **constants):
    """Lists are int64, and Python's floats float32."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        f"net {signature} {{ {body} }}"
    )
    for name, value in constants.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def reference(model, inputs):
    """Its optimiser is off, so that each node computes what the standard says."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def agree(compiled, model, tolerance=1e-5, **inputs):
    inputs = inputs or {i.name: normal(*i.shape, seed=n) for n, i in enumerate(compiled.inputs)}
    for found, expected in zip(compiled.run(inputs), reference(model, inputs), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found.flags.c_contiguous
        largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        np.testing.assert_allclose(found, expected, 0, tolerance * largest)


def checked(model, tolerance=1e-5, **inputs):
    compiled = hlprims.onnx.compile(model)
    agree(compiled, model, tolerance, **inputs)
    return compiled


def checked_in_one_plan(signature, body, samples, opset=17, **constants):
    """The plan that `compile` makes must serve all the inputs."""
    model = parsed(signature, body, opset, **constants)
    compiled = hlprims.onnx.compile(model)
    with mock.patch("hlprims.onnx.source.OnnxSource.translate", None):
        for inputs in samples:
            agree(compiled, model, **inputs)
    return compiled


def quantized(model, samples, folder, data, per_channel, form=quantization.QuantFormat.QDQ):
    """Return what ONNX Runtime's quantiser makes of a model, with `data` as in its QuantType."""
    calls, path = iter(samples), folder / "quantized.onnx"
    reader = type("Reader", (), {"get_next": lambda _: next(calls, None)})()
    data = quantization.QuantType[data]
    onnx.save(model, path)
    quantization.quantize_static(
        path, path, reader, form, per_channel=per_channel, activation_type=data
    )
    return onnx.load(path)


def kernels(compiled):
    """Return the problem string of each, from the report."""
    header, *rows, _ = compiled.report().splitlines()
    return [row[header.index("problem") :] for row in rows]


def primitives(compiled):
    return [problem.split()[0] for problem in kernels(compiled) if problem]


def classifier(size="1, 3, 8, 8"):
    """Its numbers are small integers, so that every target gives the same answer."""
    rng = np.random.default_rng(0)
    shapes = {"w": (8, 3, 1, 1), "b": (8,), "v": (8, 8, 1, 1), "head": (16, 5)}
    body = """
        a = Conv(x, w, b)  r = Relu(a)  c = Conv(r, v)  s = Add(c, r)
        j = Concat<axis = 1>(r, s)  p = ReduceMax<axes = [2, 3], keepdims = 0>(j)
        y = MatMul(p, head)  best = ArgMax<axis = 1, keepdims = 0>(y)"""
    weights = {
        name: rng.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()
    }
    return parsed(f"(float[{size}] x) => (float[N, 5] y, int64[N] best)", body, **weights)


def segmenter(size="1, 3, 16, 16"):
    body = """
        padded = Pad(x, pads)  a = Conv(padded, w)
        b = BatchNormalization(a, gain, shift, shift, gain)
        skip = Relu(b)  small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(skip)
        c = Conv<pads = [1, 1, 1, 1]>(small, v)  s = Add(c, small)
        large = Resize(s, , scales)  joined = Concat<axis = 1>(skip, large)  y = Conv(joined, u)"""
    weights = {"w": normal(16, 3, 3, 3), "v": normal(16, 16, 3, 3) / 12, "u": normal(4, 32, 1, 1)}
    numbers = {"gain": abs(normal(16)) + 1, "shift": normal(16), "scales": np.float32([1, 1, 2, 2])}
    return parsed(
        f"(float[{size}] x) => (float[N, 4, P, Q] y)",
        body,
        pads=[0, 0, 1, 1] * 2,
        **weights,
        **numbers,
    )
