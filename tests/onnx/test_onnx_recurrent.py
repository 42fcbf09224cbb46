"""RNN, GRU and LSTM with each of their options."""

import numpy as np
import pytest
from onnx_models import agree, normal, parsed, primitives, reference

import hlprims.onnx

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = 'direction = "bidirectional"'


def layer(name, options, inputs="b", sizes="T, B", ways=2):
    rows, outputs = GATES[name] * 8, ["y", "h", "c"][: 2 + (name == "LSTM")]
    given = {"n": "int32[B] n", "s": f"float[{ways}, B, 8] s"}
    signature = ", ".join([f"float[{sizes}, 4] x", *(v for k, v in given.items() if k in inputs)])
    return parsed(
        f"({signature}) => ({', '.join(f'float[] {each}' for each in outputs)})",
        f"{', '.join(outputs)} = {name}<hidden_size = 8, {options}>(x, w, r, {inputs})",
        w=normal(ways, rows, 4) / 2,
        r=normal(ways, rows, 8) / 3,
        b=normal(ways, 2 * rows),
        p=normal(ways, 24),
    )


@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        ("RNN", 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3, 0.3]', "b, n, s"),
        ("GRU", "clip = 0.8, linear_before_reset = 1", "b, n, s"),
        ("LSTM", "clip = 0.7", "b, n, s, s, p"),
    ],
)
def test_sequences_of_several_lengths(name, options, inputs):
    model = layer(name, f"{BOTH}, {options}", inputs)
    compiled = hlprims.onnx.compile(model)
    for steps, lengths in [(5, [5, 3]), (7, [1, 7, 0, 4]), (3, [2]), (1, [1, 1])]:
        x, states = normal(steps, len(lengths), 4), normal(2, len(lengths), 8)
        agree(compiled, model, x=x, n=np.int32(lengths), s=states)
    for length in (2, -1):
        with pytest.raises(RuntimeError, match=f"{name} 'y'"):
            compiled.run({"x": x, "n": np.int32([1, length]), "s": states})


@pytest.mark.parametrize(
    ("name", "activations", "more"),
    [
        ("GRU", "HardSigmoid Softsign Sigmoid ScaledTanh", "clip = 2.0"),
        ("LSTM", "Sigmoid Elu Affine HardSigmoid Softplus ThresholdedRelu", "input_forget = 1"),
    ],
)
def test_each_activation_takes_the_numbers_that_it_needs(name, activations, more):
    names = ", ".join(f'"{each}"' for each in activations.split())
    numbers = "activation_alpha = [0.3, 0.6, 0.25, 0.1], activation_beta = [0.4, 0.7]"
    model = layer(name, f"{BOTH}, activations = [{names}], {numbers}, {more}")
    agree(hlprims.onnx.compile(model), model, x=normal(6, 3, 4))


def test_the_batch_may_come_first():
    x, options = normal(6, 3, 4), 'direction = "reverse"'
    y, h = reference(layer("RNN", options, ways=1), {"x": x})
    turned = hlprims.onnx.compile(layer("RNN", f"{options}, layout = 1", sizes="B, T", ways=1))
    found = turned.run({"x": x.swapaxes(0, 1)})
    np.testing.assert_allclose(found[0], y.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(found[1], h.swapaxes(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f'{BOTH}, activations = ["Tanh", "Tanh"]', "needs 4 activations"),
        ('activations = ["Tanh", "Swish"]', "an activation"),
        ('direction = "forward"', "weights for 2 ways"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hlprims.onnx.compile(layer("GRU", options, sizes="5, 2"))


@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [("GRU", f"{BOTH}, linear_before_reset = 1", "b, , s"), ("LSTM", BOTH, "b, , s, s")],
)
def test_one_narrow_sequence_is_one_kernel(name, options, inputs):
    model = layer(name, options, inputs)
    compiled = hlprims.onnx.compile(model)
    for steps, batch in [(5, 3), (1, 1), (300, 1)]:
        agree(compiled, model, x=normal(steps, batch, 4), s=normal(2, batch, 8))
    assert primitives(compiled).count("recurrence") == 2
    x = normal(6, 1, 4)
    x[2, 0, 0] = np.nan
    y, *_ = compiled.run({"x": x, "s": normal(2, 1, 8)})
    assert np.isnan(y).all((2, 3)).T.tolist() == [[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]
