"""ONNX's own node tests, through the public functions."""

import contextlib
import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import hlprims as hp
from hlprims.engine.recipe import Recipe
from hlprims.ops.resize.functions import describe
from hlprims.problems.reduce import KINDS
from hlprims.problems.resize import COORDINATES

pytestmark = pytest.mark.outside

IN_OTHER_TYPES = {"test_maxpool_2d_uint8"}


def window(rank, auto_pad=b"NOTSET", pads=None, strides=None, dilations=None, kernel_shape=None):
    pads = pads or [0] * 2 * rank
    named = {b"SAME_UPPER": "same", b"SAME_LOWER": "same_lower", b"VALID": "valid"}
    padding = named.get(auto_pad) or list(zip(pads[:rank], pads[rank:], strict=True))
    return {"stride": strides or 1, "dilation": dilations or 1, "padding": padding}


def conv(x, w, bias=None, group=1, **attributes):
    return hp.conv(x, w, bias, groups=group, **window(x.ndim - 2, **attributes))


def conv_transpose(x, w, bias=None, group=1, output_padding=0, output_shape=None, **attributes):
    options = window(x.ndim - 2, **attributes)
    if isinstance(options["padding"], str) or output_shape:
        # Both state the size of the result, which is how the backward pass is asked for it.
        assert bias is None
        size = output_shape or np.multiply(x.shape[2:], options["stride"]).tolist()
        shape = (len(x), w.shape[1] * group, *size)
        return hp.conv_backward_data(x, w, shape, groups=group, **options)
    return hp.conv_transpose(x, w, bias, groups=group, output_padding=output_padding, **options)


def max_pool(x, kernel_shape, ceil_mode=0, storage_order=0, indices=False, **attributes):
    options = window(x.ndim - 2, **attributes) | {"ceil_mode": bool(ceil_mode)}
    if not indices:
        return hp.max_pool(x, kernel_shape, **options)
    y, places = hp.max_pool(x, kernel_shape, return_indices=True, **options)
    # ONNX counts through the whole tensor, and may count a plane by columns.
    size, order = x.shape[2:], "CF"[storage_order]
    places = np.ravel_multi_index(np.unravel_index(places, size), size, order=order)
    planes = np.arange(np.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(size))
    return y, places + planes * np.prod(size)


def avg_pool(x, kernel_shape, ceil_mode=0, count_include_pad=0, **attributes):
    options = window(x.ndim - 2, **attributes) | {"ceil_mode": bool(ceil_mode)}
    divisor = "window" if count_include_pad else "exclude_padding"
    return hp.avg_pool(x, kernel_shape, divisor=divisor, **options)


def gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    a, b = a.mT if transA else a, b.mT if transB else b
    return hp.gemm(a, b, c, alpha=alpha, beta=0 if c is None else beta)


class UnclaimedError(Exception):
    """The case has an option that the function does not."""


def layer_norm(x, scale, bias=None, axis=-1, epsilon=1e-5, indices=False, rms=False):
    return hp.layer_norm(x, scale, bias, axis=axis, eps=epsilon, rms=rms)


def group_norm(x, scale, bias, num_groups=None, epsilon=1e-5):
    return hp.group_norm(x, num_groups or x.shape[1], scale, bias, eps=epsilon)


def reduce(kind, x, axes=(), keepdims=1, noop_with_empty_axes=0):
    if not x.size or x.dtype == bool:
        raise UnclaimedError
    axes = list(axes) if len(axes) or noop_with_empty_axes else None
    return hp.reduce(x, kind, axes, keepdims=bool(keepdims))


def resize(x, roi=None, scales=None, sizes=None, mode=b"nearest", **attributes):
    coordinates = attributes.pop("coordinate_transformation_mode", b"half_pixel").decode()
    rounding = attributes.pop("nearest_mode", b"round_prefer_floor").decode()
    if attributes or mode == b"cubic" or coordinates not in COORDINATES:
        raise UnclaimedError
    size, scale = (None if given is None else given[2:].tolist() for given in (sizes, scales))
    if coordinates == "align_corners" and scale and min(scale) < 1:
        raise UnclaimedError  # ONNX leaves the size unrounded here, and PyTorch does not.
    problem = describe({"x": x}, size, scale, mode.decode(), coordinates, rounding)
    return hp.Plan(Recipe("resize", problem), {})(x)


def attention(q, k, v, mask=None, *cache, is_causal=0, scale=None, **others):
    if cache or others or q.ndim != 4 or q.dtype != np.float32:
        raise UnclaimedError
    return hp.attention(q, k, v, mask, causal=bool(is_causal), scale=scale)


def roi_align(x, boxes, images, output_height, output_width, mode=b"avg", **attributes):
    if mode != b"avg":
        raise UnclaimedError
    aligned = attributes.pop("coordinate_transformation_mode") == b"half_pixel"
    rois, size = np.column_stack([images, boxes]), (output_height, output_width)
    return hp.roi_align(x, rois, size, aligned=aligned, **attributes)


def binary(step):
    def run(x, operand):
        if x.dtype != np.float32:
            raise UnclaimedError
        return hp.elementwise(x, [step(operand)])

    return run


OPERATORS = {
    "Softmax": hp.softmax,
    "LogSoftmax": functools.partial(hp.softmax, log=True),
    "LayerNormalization": layer_norm,
    "RMSNormalization": functools.partial(layer_norm, rms=True),
    "GroupNormalization": group_norm,
    "InstanceNormalization": group_norm,
    **{f"Reduce{kind.title()}": functools.partial(reduce, kind) for kind in KINDS},
    "Resize": resize,
    "Attention": attention,
    "RoiAlign": roi_align,
    **{name.title(): binary(getattr(hp.post, name)) for name in ("add", "sub", "mul", "div")},
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
    "AveragePool": avg_pool,
    "GlobalMaxPool": lambda x: hp.max_pool(x, x.shape[2:]),
    "GlobalAveragePool": lambda x: hp.avg_pool(x, x.shape[2:]),
    "Gemm": gemm,
    "MatMul": hp.gemm,
}


CLAIMED = {
    "Softmax": 7,
    "LogSoftmax": 13,
    "LayerNormalization": 19,
    "RMSNormalization": 19,
    "GroupNormalization": 2,
    "InstanceNormalization": 2,
    "ReduceSum": 10,
    "ReduceMean": 8,
    "ReduceMax": 8,
    "ReduceMin": 8,
    "Resize": 11,
    "Attention": 20,
    "RoiAlign": 2,
    "Add": 2,
    "Sub": 3,
    "Mul": 3,
    "Div": 3,
    "Conv": 6,
    "ConvTranspose": 11,
    "MaxPool": 18,
    "AveragePool": 24,
    "GlobalMaxPool": 3,
    "GlobalAveragePool": 2,
    "Gemm": 22,
    "MatMul": 7,
}
"""The cases of onnx 1.24 whose options and types the functions have. A later onnx has more."""


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):  # other operators' cases overflow on purpose
        cases = load_model_tests(kind="node")
    return [case for case in cases if case.model and len(case.model.graph.node) == 1]


def run(case):
    (node,) = case.model.graph.node
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    attributes |= {"indices": True} if len(node.output) > 1 else {}
    for inputs, outputs in case.data_sets:
        if inputs[0].dtype in (np.float16, np.float64):
            raise UnclaimedError
        given = iter(inputs)
        arguments = [next(given) if name else None for name in node.input]
        results = OPERATORS[node.op_type](*arguments, **attributes)
        # Of a norm's outputs we give the first, and not its statistics.
        for result, expected in zip(
            results if isinstance(results, tuple) else [results], outputs, strict=False
        ):
            assert result.shape == np.shape(expected), case.name
            np.testing.assert_allclose(result, expected, case.rtol, 1e-6, err_msg=case.name)


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_tests(operator):
    cases = [case for case in node_tests() if case.model.graph.node[0].op_type == operator]
    passed = 0
    for case in cases:
        if case.name in IN_OTHER_TYPES:
            with pytest.raises(TypeError, match="must be float32"):
                run(case)
            continue
        with contextlib.suppress(UnclaimedError):
            run(case)
            passed += 1
    assert passed >= CLAIMED[operator]
