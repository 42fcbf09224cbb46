"""Seeded random graphs against ONNX Runtime, and damaged ones. `SEEDS=0:500` draws more."""

import contextlib
import os
import random
import resource

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import agree, classifier, normal, reference

from hlprims.graph.jobs import Jobs
from hlprims.graph.lower import lower
from hlprims.graph.simplify import simplify
from hlprims.onnx import compile
from hlprims.onnx.source import OnnxSource

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:4").split(":")))


class Drawing:
    """Values have four axes. Each method adds a few nodes that read `x`."""

    def __init__(self, seed):
        self.rng, self.nodes, self.constants = random.Random(seed), [], []
        shape = [self.rng.choice(sizes) for sizes in ([1, 2], [1, 3, 8, 20], [1, 6, 9], [4, 7])]
        self.inputs = {"x": normal(*shape)}
        self.shapes = {"x": tuple(shape)}

    def model(self, outputs):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shapes["x"])]
        ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "drawn", inputs, ends, self.constants)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])

    def node(self, operator, *inputs, **attributes):
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        self.shapes[name] = reference(self.model([name]), self.inputs)[0].shape
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def alike(self, x, but=None):
        def outline(name):
            return [size for axis, size in enumerate(self.shapes[name]) if axis != but]

        return self.rng.choice([name for name in self.shapes if outline(name) == outline(x)])

    def conv(self, x):
        channels, side = self.shapes[x][1], self.rng.choice([1, 1, 3])
        groups = self.rng.choice([1, 1, channels])
        outputs = self.rng.choice([channels, 8]) if groups == 1 else channels
        w = normal(outputs, channels // groups, side, side) / np.float32(side * channels**0.5)
        strides = [self.rng.choice([1, 1, 1, 2])] * 2
        return self.node(
            "Conv", x, w, normal(outputs), group=groups, pads=[side // 2] * 4, strides=strides
        )

    def residual(self, x):
        y = self.conv(x)
        return self.node("Add", y, self.alike(y))

    def pool(self, x):
        return self.node(
            self.rng.choice(["MaxPool", "AveragePool"]), x, kernel_shape=[2, 3], pads=[0, 1, 1, 1]
        )

    def activation(self, x):
        return self.node(self.rng.choice(["Relu", "Tanh", "Sigmoid", "HardSwish", "Neg"]), x)

    def arithmetic(self, x):
        constant = normal(*(self.rng.choice([1, size]) for size in self.shapes[x]))
        operands = [x, self.rng.choice([self.alike(x), constant])]
        return self.node(
            self.rng.choice(["Add", "Sub", "Mul", "Max"]), *self.rng.sample(operands, 2)
        )

    def gate(self, x):
        axes = self.rng.sample(range(4), self.rng.randint(1, 2))
        return self.node(
            "Mul", x, self.node(self.rng.choice(["ReduceMean", "ReduceMax"]), x, axes=axes)
        )

    def concat(self, x):
        axis = self.rng.choice([0, 1, 1, 1, 2, 3])
        return self.node(
            "Concat", x, *(self.alike(x, axis) for _ in range(self.rng.randint(1, 2))), axis=axis
        )

    def cut(self, x):
        axis = self.rng.choice([0, 1, 1, 2, 3])
        start = self.rng.randrange(self.shapes[x][axis])
        step = self.rng.choice([1, 1, 1, 2, -1])
        return self.node("Slice", x, [start], [99 * step], [axis], [step])

    def pad(self, x):
        return self.node(
            "Pad", x, [0, 0, 1, 0, 0, 0, 1, 2], mode=self.rng.choice(["constant", "edge"])
        )

    def transpose(self, x):
        return self.node("Transpose", x, perm=self.rng.sample(range(4), 4))

    def reshape(self, x):
        return self.node("Reshape", x, self.rng.sample(self.shapes[x], 4))

    def product(self, x):
        size = self.shapes[x][3]
        return self.node("MatMul", x, normal(size, self.rng.choice([size, 5])) / np.float32(size))

    def softmax(self, x):
        return self.node("Softmax", x, axis=self.rng.randrange(4))

    def resize(self, x):
        return self.node(
            "Resize", x, "", np.float32([1, 1, 2, 2]), mode=self.rng.choice(["nearest", "linear"])
        )

    def draw(self, count):
        kinds = [self.conv, self.residual, self.activation, self.arithmetic, self.concat] * 2
        kinds += [self.pool, self.gate, self.cut, self.pad, self.transpose, self.reshape]
        kinds += [self.product, self.softmax, self.resize]
        for _ in range(count):
            last = self.rng.choice(kinds)(
                self.rng.choice([*self.shapes][-1:] * 3 + [*self.shapes][-3:])
            )
        return self.model(dict.fromkeys([last, self.rng.choice([*self.shapes][1:])]))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed):
    drawing = Drawing(seed)
    model = drawing.draw(9)
    print(*(helper.printable_node(node) for node in model.graph.node), drawing.shapes, sep="\n")
    dtype = "bfloat16" if seed % 8 == 7 else "float32"
    agree(
        compile(model, dtype=dtype), model, 0.1 if dtype == "bfloat16" else 1e-4, **drawing.inputs
    )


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
            if all(each.is_fixed() for each in source.inputs) and not source.settings:
                lower(
                    simplify(source.translate([each.shape for each in source.inputs], {})),
                    Jobs("fixed"),
                )
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 4 << 20
