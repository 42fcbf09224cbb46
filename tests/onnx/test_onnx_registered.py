"""A primitive from outside the package stands for an operator."""

import pickle
from functools import partial

import numpy as np
import onnx.parser
import pytest
from onnx_models import parsed
from own_primitive import ENTRY, expected, integers, mix

import hlprims as hp
import hlprims.onnx
from hlprims import explore
from hlprims.engine.registry import PRIMITIVES
from hlprims.explore.results import operations
from hlprims.graph.model import Model
from hlprims.measure.trial import Trial
from hlprims.onnx.registered import REGISTERED
from hlprims.onnx.source import OnnxSource

W = integers(4, 3)


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    monkeypatch.setitem(PRIMITIVES, "mix", ENTRY)
    known = dict(PRIMITIVES)
    yield
    REGISTERED.clear()
    for name in PRIMITIVES.keys() - known.keys():
        del PRIMITIVES[name]


def model_of(body, outputs="float[N, 3, L] y", functions=""):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17, "my": 1]>
        net (float[N, 4, L] a, float[M, 4, K] b) => ({outputs}) {{ {body} }} {functions}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return model


def layers(model, dtype="float32"):
    planner = Model(OnnxSource(model), None, dtype, "auto", False)._planner
    sketch = planner.sketch([(2, 4, 5)] * 2)
    return [call.label for call in planner.program(sketch).calls()], sketch.guards


def test_at_free_sizes_pickled_explored_and_in_a_bundle(tmp_path):
    @hlprims.onnx.register("Mix", domain="my")
    def _(a, b, w, shift=0):
        return mix(a, b, w, shift)

    source = model_of(
        "y, rest = my.Mix<shift = 2>(a, b, w)  z = Relu(rest)", "float[N, 3, L] y, float[N, 4, L] z"
    )
    ranges = dict.fromkeys("ab", (range(1, 4), 4, range(2, 40)))
    model = hlprims.onnx.compile(source, ranges)
    bundle = hp.load(hp.build(model, tmp_path / "net", targets=["generic"]))
    REGISTERED.clear()
    plans = len(model._plans)
    for shape in [(1, 4, 2), (3, 4, 37)]:
        a, b = integers(*shape), integers(*shape, seed=1)
        y, rest = expected(a, b, W, 2)
        for each in (model, bundle, pickle.loads(pickle.dumps(model))):
            found = each.run({"a": a, "b": b})
            assert np.array_equal(found[0], y) and np.array_equal(found[1], np.maximum(rest, 0))
    assert len(model._plans) == plans
    assert " pack " not in model.report()  # The weights were packed beforehand.

    layer = model.layers["y"]
    assert layer.is_in_model
    assert Trial(layer).check() == 0 and operations(layer) == 2 * 3 * 4 * 3 * 37
    text = model.report().splitlines()[1].partition(" mix ")[2]
    assert explore.problem("mix", text).problem == layer.problem


def test_fused_layers_take_the_models_layout_at_any_size():
    @hlprims.onnx.register("Conv")
    def _(x, w, strides=None):
        if not strides:
            return NotImplemented
        return hp.fuse(x, partial(hp.conv, w=w), partial(hp.max_pool, kernel=1, stride=strides))

    w, v = integers(8, 3, 1, 1), integers(8, 8, 1, 1)
    signature = "(float[N, 3, H, W] x) => (float[N, 8, P, Q] y)"
    source = parsed(signature, "c = Conv(x, w)  y = Conv<strides = [2, 2]>(c, v)", w=w, v=v)
    model = hlprims.onnx.compile(source, {"x": (2, 3, range(4, 40), range(4, 40))})
    for shape in [(2, 3, 4, 5), (2, 3, 33, 8)]:
        x = integers(*shape)
        wanted = np.einsum("po,oi,nihw->nphw", v[..., 0, 0], w[..., 0, 0], x)[..., ::2, ::2]
        assert np.array_equal(model.run({"x": x})[0], wanted)
    assert len(model._plans) == 1 and list(model.layers) == ["c", "y", "y:copy"]
    assert model.layers["y"].problem.inputs[0].layout == "channels_last"
    assert "conv_then_max_pool" in model.report()


def test_a_size_that_reaches_an_option_is_compiled_in():
    hlprims.onnx.register("Mix", "my")(lambda a, b, w: mix(a, b, w, a.shape[2]))
    (layer,), guards = layers(model_of("y = my.Mix(a, b, w)"))
    assert layer.recipe.problem.shift == 5 and guards.has_pins


def test_it_stays_float32_in_a_narrow_model_and_may_call_ours():
    @hlprims.onnx.register("Mix", "my")
    def _(a, b, w):
        y, _ = mix(a, b, w, 0)
        return hp.gemm(y.transpose(0, 2, 1), w[:3] * 2).transpose(0, 2, 1)

    found, _ = layers(model_of("y = my.Mix(a, b, w)"), "bfloat16")
    first, second, _ = (layer.recipe.problem for layer in found)
    assert [layer.name for layer in found] == ["y", "y#2", "y:copy"]
    assert first.inputs[0].dtype == "float32" and second.constant_b


def test_it_takes_the_place_of_a_function_or_of_ours_unless_it_declines():
    function = '<domain: "my", opset_import: ["": 17]> Mix (a, b, w) => (y) { y = Add(a, b) }'
    source = model_of("y = my.Mix(a, b, w)", functions=function)
    assert layers(source)[0][0].recipe.primitive == "elementwise"
    hlprims.onnx.register("Mix", "my")(lambda a, b, w: mix(a, b, w, 0))
    assert layers(source)[0][0].recipe.primitive == "mix"

    @hlprims.onnx.register("Softmax")
    def _(x, axis=-1):
        return mix(x, x, W, 0)[1] if axis == 1 else NotImplemented

    found, _ = layers(model_of("s = Softmax<axis = 1>(a)  y = Softmax(s)"))
    assert [layer.recipe.primitive for layer in found] == ["mix", "softmax"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a, "my.Mix 'y'.*takes 2 positional arguments"),
        (lambda a, b, w: np.sin(a), "an activation has no elements yet"),
        (lambda a, b, w: a.sliced(2, 1, 2), "only by reshape and transpose"),
        (lambda a, b, w: None, "must return what a primitive gave"),
        (lambda a, b, w: NotImplemented, "declines this form"),
        (lambda a, b, w: mix(a, b, w.T, 0), "w must have shape"),
        (lambda a, b, w: mix(a, b, w, 0, out=a), "leave out out="),
        (lambda a, b, w: w.fill(0), "read-only"),
    ],
)
def test_a_mistake_names_the_node(function, message):
    hlprims.onnx.register("Mix", "my")(function)
    with pytest.raises(ValueError, match=message):
        layers(model_of("y = my.Mix(a, b, w)"))


def test_an_unknown_operator_says_how_to_add_it():
    with pytest.raises(hlprims.onnx.UnsupportedError, match=r"(?s)my.Mix: 'y'.*onnx.register"):
        hlprims.onnx.compile(model_of("y = my.Mix(a, b, w)"))
    with pytest.raises(TypeError, match="such as @register"):
        hlprims.onnx.register(lambda x: x)
