"""Operators whose results could depend on the architecture, against the same model on this one.

Those are the ones in C, and all that meet NaN, overflow or rounding. With SEEDS, as in a soak,
the model also has every function of one element.
"""

import os

import numpy as np
import onnx
import pytest
from board import CPUS, every_cpu
from onnx_models import normal, parsed

import hlprims as hp
import hlprims.onnx

pytestmark = pytest.mark.arm

EDGES = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1, -1, 1.5, 2.5, -2.5, 65520, 3e38, -1e30, 1e-20]
WHOLE = [0, 1, -1, 7, -7, 31, 32, 255, 2**31 - 1, -(2**31)]


def pairs(values, dtype):
    return (each.astype(dtype).ravel() for each in np.meshgrid(values, values))


INPUTS = dict(zip("abij", (*pairs(EDGES, np.float32), *pairs(WHOLE, np.int32)), strict=True))
INPUTS |= {"boxes": normal(1, 40, 4), "scores": normal(1, 1, 40), "x": normal(3, 16, 16)}
CONSTANTS = {"k": [40], "axis": 1, "half": 0.5, "three": np.uint8(3), "last": [3]}

EXACT = [
    "_, # = TopK(a, k)",
    "# = NonMaxSuppression(boxes, scores, k, half)",
    "# = CumSum(x, axis)",
    "wide# = Cast<to = 11>(x)  # = Det(wide#)",
    "# = RandomUniformLike<seed = 1.0>(x)",
    "half# = Cast<to = 10>(a)  # = Cast<to = 1>(half#)",
    "quotient# = Div(i, j)  rest# = Mod(i, j)  # = BitwiseXor(quotient#, rest#)",
    "most# = Max(a, b)  # = Round(most#)",
]
CLOSE = ["# = Sin(a)"]
if "SEEDS" in os.environ:
    ONE = "Abs Ceil Floor Neg Relu LeakyRelu Sign IsNaN IsInf Shrink"
    TWO = "Add Sub Mul Min Mod<fmod=1> Equal Less LessOrEqual Greater PRelu"
    EXACT += [f"# = {name}(a)" for name in ONE.split()]
    EXACT += [f"# = {name}(a, b)" for name in TWO.split()]
    EXACT += [f"# = {name}(i, j)" for name in ("Add", "Mul", "Max", "Mod<fmod=1>")]
    EXACT += [f"# = Cast<to = {to}>({name})" for to in (3, 6, 7) for name in "xi"]
    EXACT += [f"# = Cast<to = {to}>({name})" for to in (1, 9, 11) for name in "ai"]
    EXACT += ["# = Unique(a)", "# = NonZero(a)"]
    EXACT += ["# = ArgMax(a)", "# = ReduceMin(a)", "# = QuantizeLinear(a, half, three)"]
    EXACT += ["half# = Cast<to = 16>(a)  # = Cast<to = 1>(half#)"]
    ONE = "Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish"
    ONE += " Log Mish Reciprocal Selu Sigmoid Sinh Softplus Softsign Sqrt Tan Tanh"
    CLOSE += [f"# = {name}(a)" for name in ONE.split()]
    CLOSE += ["# = Pow(a, b)", "# = Div(a, b)", "# = RandomNormalLike<seed = 1.0>(x)"]
    CLOSE += ["real# = Unsqueeze(x, last)  # = DFT(real#)", "# = LogSoftmax(x)"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    lines = {f"y{number}": line for number, line in enumerate(EXACT + CLOSE)}
    body = "\n".join(line.replace("#", name) for name, line in lines.items())
    model = parsed(f"() => ({', '.join(lines)})", body, 20, **CONSTANTS)
    for name, array in INPUTS.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    compiled, folder = hlprims.onnx.compile(model), tmp_path_factory.mktemp("operators")
    return hp.build(compiled, folder, targets=list(CPUS.values())), compiled.run(INPUTS)


def run_model(folder, inputs):
    import hlprims as hp

    return hp.load(folder).run(inputs)


@every_cpu
def test_operators_give_what_they_do_here(board, built, cpu):
    folder, here = built
    there = board.call(cpu, run_model, folder, INPUTS)
    wrong = []
    for line, found, expected in zip(EXACT + CLOSE, there, here, strict=True):
        if line in EXACT:
            is_same = np.array_equal(found, expected, equal_nan=True)
        else:
            is_same = np.allclose(found, expected, 1e-5, 1e-6, equal_nan=True)
        wrong += [line] * (not is_same)
    assert not wrong
