"""Seeded random ONNX graphs, which ONNX Runtime runs as they grow."""

import itertools
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx_models import normal, reference


class Drawing:
    """Values have four axes, and each method adds a few nodes that read `x`.

    With `free` sizes the graph is valid for three inputs, one of them a single pixel, and a size
    that differs between them is a tuple in `shapes`.
    """

    def __init__(self, seed, free=False):
        self.rng, self.nodes, self.constants = random.Random(seed), [], []
        choices = ([1, 2], [1, 3, 8, 20], [1, 6, 9], [4, 7])
        if self.rng.random() < 0.25:  # Large enough for Winograd's algorithm and for whole tiles.
            choices = ([1], [32, 40, 64], [14, 17], [14, 20])
        first = [self.rng.choice(sizes) for sizes in choices]
        second = [self.rng.choice([1, 3]), first[1], self.rng.choice([2, 13]), first[3] + 1]
        shapes = [first, second, [1, first[1], 1, 1]] if free else [first]
        self.samples, self.numbers = [{"x": normal(*shape)} for shape in shapes], itertools.count()
        self.shapes = {"x": _joint(sample["x"] for sample in self.samples)}

    def model(self, outputs):
        shape = [_fixed(size) or name for size, name in zip(self.shapes["x"], "NCHW", strict=True)]
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
        ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "drawn", inputs, ends, self.constants)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])

    def draw(self, count, control=True):
        last = "x"
        while count:
            x = self.rng.choice([last] * 3 + [*self.shapes][-3:])
            if made := self.any_kind(x, control):
                last, count = made, count - 1
        return self.model(dict.fromkeys([last, self.rng.choice([*self.shapes][1:])]))

    def any_kind(self, x, control):
        kinds = [self.conv, self.residual, self.activation, self.arithmetic, self.concat] * 3
        kinds += [self.pool, self.gate, self.cut, self.pad, self.transpose, self.reshape]
        kinds += [self.product, self.softmax, self.resize, self.upward, self.norm, self.choose]
        kinds += [self.gather, self.repeat, self.similarity, self.adapter, self.adapter]
        kinds += [self.towers, self.excite, self.glu, self.shuffle]
        return self.rng.choice(kinds + [self.branch, self.loop] * 2 * control)(x)

    def step(self, operator, *inputs, **attributes):
        """Add a node whose result, of any type and rank, only the next one reads."""
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        name = f"v{next(self.numbers)}"
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def node(self, operator, *inputs, **attributes):
        name = self.step(operator, *inputs, **attributes)
        model = self.model([name])
        self.shapes[name] = _joint(reference(model, sample)[0] for sample in self.samples)
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, terms=1):
        return normal(*shape, seed=len(self.constants)) / np.float32(terms**0.5)

    def size(self, x, axis):
        """Return None for one that is free."""
        return _fixed(self.shapes[x][axis])

    def least(self, x, axis):
        return int(np.min(self.shapes[x][axis]))

    def alike(self, x, but=None):
        def outline(name):
            return [size for axis, size in enumerate(self.shapes[name]) if axis != but]

        return self.rng.choice([name for name in self.shapes if outline(name) == outline(x)])

    def conv(self, x):
        if not (channels := self.size(x, 1)):
            return None
        side, groups = self.rng.choice([1, 3]), self.rng.choice([1, 1, channels])
        outputs = self.rng.choice([channels, channels, 8, 36]) if groups == 1 else channels
        w = self.weights(
            outputs, channels // groups, side, side, terms=side**2 * channels // groups
        )
        how = {"pads": [side // 2] * 4, "strides": [self.rng.choice([1, 1, 1, 2])] * 2}
        return self.node("Conv", x, w, self.weights(outputs), group=groups, **how)

    def upward(self, x):
        if not (channels := self.size(x, 1)):
            return None
        side, outputs = self.rng.choice([2, 3, 4]), self.rng.choice([channels, 5])
        w, pads = self.weights(channels, outputs, side, side, terms=channels), [(side - 1) // 2] * 4
        return self.node("ConvTranspose", x, w, self.weights(outputs), strides=[2, 2], pads=pads)

    def residual(self, x):
        y = self.conv(x)
        return y and self.node("Add", y, self.alike(y))

    def pool(self, x):
        kind = self.rng.choice(["MaxPool", "AveragePool"])
        return self.node(kind, x, kernel_shape=[2, 3], pads=[0, 1, 1, 1])

    def activation(self, x):
        kinds = ["Relu", "Relu", "Clip", "LeakyRelu", "Tanh", "Sigmoid", "HardSwish", "Neg"]
        kind = self.rng.choice(kinds)
        limits = np.float32([self.rng.choice([0, -1]), 1.5]) if kind == "Clip" else ()
        return self.node(kind, x, *limits)

    def arithmetic(self, x):
        constant = self.weights(*(self.rng.choice([1, self.size(x, a) or 1]) for a in range(4)))
        operands = self.rng.sample([x, self.rng.choice([self.alike(x), constant])], 2)
        return self.node(self.rng.choice(["Add", "Sub", "Mul", "Max"]), *operands)

    def choose(self, x):
        """Both sides agree where the condition changes, so that rounding cannot flip a result."""
        is_positive, bent = self.step("Greater", x, np.float32(0)), self.step("Tanh", x)
        return self.node("Where", is_positive, x, bent)

    def norm(self, x):
        kind = self.rng.choice(["Batch", "Batch", "Instance", "Layer"])
        if not (size := self.size(x, 3 if kind == "Layer" else 1)):
            return None
        numbers = [self.weights(size), self.weights(size) / 2]
        numbers += [normal(size), abs(normal(size)) + 1] if kind == "Batch" else []
        # A large epsilon keeps rows that are nearly constant from magnifying their rounding.
        return self.node(f"{kind}Normalization", x, *numbers, epsilon=0.5)

    def gate(self, x):
        axes = self.rng.sample(range(4), self.rng.randint(1, 2))
        summary = self.node(self.rng.choice(["ReduceMean", "ReduceMax"]), x, axes=axes)
        return self.node("Mul", x, summary)

    def excite(self, x):
        if not (channels := self.size(x, 1)):
            return None
        w = self.weights(channels, channels, 1, 1, terms=channels)
        scores = self.step("Conv", self.step("GlobalAveragePool", x), w)
        return self.node("Mul", self.step("Sigmoid", scores), x)

    def glu(self, x):
        axis = self.rng.choice([1, 3])
        if (size := self.size(x, axis) or 1) % 2:
            return None
        value, gate = (
            self.step("Slice", x, [at], [at + size // 2], [axis]) for at in (0, size // 2)
        )
        return self.node("Mul", value, self.step("Sigmoid", gate))

    def shuffle(self, x):
        if (self.size(x, 1) or 1) % 2:
            return None
        halves = [0, 2, self.size(x, 1) // 2, 0, 0]
        groups = self.step("Reshape", self.step("Unsqueeze", x, [1]), halves)
        mixed = self.step("Transpose", groups, perm=[0, 2, 1, 3, 4])
        return self.node("Reshape", mixed, self.step("Shape", x))

    def towers(self, x):
        """Inception's: a few chains from one value, joined along the channels."""
        ends = [x]
        for _ in range(self.rng.randint(2, 3)):
            y = self.rng.choice([self.conv, self.conv, self.pool])(x)
            if y and self.shapes[y][2:] == self.shapes[x][2:]:
                ends.append(self.activation(y))
        return self.node("Concat", *ends[self.rng.randrange(2) - len(ends) :], axis=1)

    def body(self, x):
        """Return the nodes of a subgraph that ends in a value of the shape of `x`, and its name."""
        before, shapes = len(self.nodes), dict(self.shapes)
        while True:
            y = self.any_kind(x, control=self.rng.random() < 0.5)
            is_alike = y and self.shapes[y] == shapes[x]
            y = is_alike and self.rng.choice([self.activation, self.arithmetic])(y)
            nodes, self.nodes, self.shapes = self.nodes[before:], self.nodes[:before], dict(shapes)
            if y:
                return nodes, y

    def branch(self, x):
        """The condition reads the model's input, so that rounding cannot flip it."""
        total = self.step("ReduceSum", "x", keepdims=0)
        condition = self.step(self.rng.choice(["Less", "Greater"]), total, np.float32(0))
        yes, no = (_subgraph(nodes, [], [y]) for nodes, y in (self.body(x), self.body(x)))
        return self.node("If", condition, then_branch=yes, else_branch=no)

    def loop(self, x):
        """Its count is a constant, or follows from a size."""
        size = self.step("Gather", self.step("Shape", x), np.int64(self.rng.randrange(4)))
        count = self.rng.choice([np.int64(0), np.int64(2), self.step("Mod", size, np.int64(4))])
        state = self.node("Identity", x)
        nodes, y = self.body(state)
        del self.nodes[-1], self.shapes[state]
        # Tanh keeps the state, and so its rounding errors, from growing.
        nodes += [
            helper.make_node("Tanh", [y], [f"{state}_next"]),
            helper.make_node("Identity", [f"{state}_on"], [f"{state}_more"]),
        ]
        inputs, outputs = [f"{state}_i", f"{state}_on", state], [f"{state}_more", f"{state}_next"]
        return self.node("Loop", count, np.True_, x, body=_subgraph(nodes, inputs, outputs))

    def concat(self, x):
        axis = self.rng.choice([0, 1, 1, 2, 3, 3])
        others = [self.alike(x, axis) for _ in range(self.rng.randint(1, 2))]
        return self.node("Concat", x, *others, axis=axis)

    def cut(self, x):
        axis, step = self.rng.choice([0, 1, 1, 2, 3]), self.rng.choice([1, 1, 1, 2, -1])
        start = self.rng.randrange(self.least(x, axis))
        return self.node("Slice", x, [start], [9999 * step], [axis], [step])

    def gather(self, x):
        axis = self.rng.randrange(4)
        places = range(-self.least(x, axis), self.least(x, axis))
        return self.node("Gather", x, self.rng.choices(places, k=3), axis=axis)

    def repeat(self, x):
        return self.node("Tile", x, self.rng.sample([1, 1, 1, 2], 4))

    def pad(self, x):
        mode = self.rng.choice(["constant", "edge"])
        return self.node("Pad", x, self.rng.choices([0, 0, 1, 2], k=8), mode=mode)

    def transpose(self, x):
        return self.node("Transpose", x, perm=self.rng.sample(range(4), 4))

    def reshape(self, x):
        shape = self.step("Gather", self.step("Shape", x), self.rng.sample(range(4), 4))
        return self.node("Reshape", x, shape)

    def product(self, x):
        if not (size := self.size(x, 3)):
            return None
        return self.node("MatMul", x, self.weights(size, self.rng.choice([size, 5]), terms=size))

    def adapter(self, x):
        """A product with a residual or a table of positions, which is then joined or padded."""
        if not (y := self.product(x)):
            return None
        table = self.weights(*(self.size(y, axis) or 1 for axis in range(4)))
        y = self.node("Add", y, self.rng.choice([self.alike(y), table]))
        return self.rng.choice([self.concat, self.concat, self.pad])(y)

    def similarity(self, x):
        """Attention, as exporters spell it out."""
        keys = self.step("Transpose", self.step("Tanh", self.alike(x)), perm=[0, 1, 3, 2])
        scores = self.step("Mul", self.step("MatMul", x, keys), np.float32(0.125))
        return self.node("MatMul", self.step("Softmax", scores, axis=-1), self.alike(x))

    def softmax(self, x):
        return self.node("Softmax", x, axis=self.rng.randrange(4))

    def resize(self, x):
        mode = self.rng.choice(["nearest", "linear"])
        return self.node("Resize", x, "", np.float32([1, 1, 2, 2]), mode=mode)


def _subgraph(nodes, inputs, outputs):
    def declared(names):
        kinds = [TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT][-len(names) :]
        return [
            helper.make_tensor_value_info(name, kind, None if kind == TensorProto.FLOAT else [])
            for name, kind in zip(names, kinds, strict=False)
        ]

    return helper.make_graph(nodes, outputs[-1], declared(inputs), declared(outputs))


def _joint(arrays):
    shapes = (array.shape for array in arrays)
    return tuple(sizes if len(set(sizes)) > 1 else sizes[0] for sizes in zip(*shapes, strict=True))


def _fixed(size):
    return size if isinstance(size, int) else None
