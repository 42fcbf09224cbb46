"""Keeps a float model's convolutions in bytes, with scales that sample inputs have shown.

An `Observer` makes a float32 plan give its activations as outputs, and a `Calibration` puts a pair
of quantise and dequantise on each. Both come after the post-ops are fused, so only what reaches
memory is rounded. Matrix products are left to take a scale for each row at run time, since the
rows of a transformer differ too much for a fixed one.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import Quantized
from hlprims.graph import ops
from hlprims.graph.ir import Graph, Node, Value, constant, name_nodes
from hlprims.graph.jumps import is_jump
from hlprims.graph.kinds.kernels import AvgPool, Conv, Convolution, Elementwise, Resize
from hlprims.graph.kinds.memory import Concat
from hlprims.graph.layouts import channels_last
from hlprims.graph.precision import unrounded
from hlprims.graph.quantization import only_selects
from hlprims.graph.ranges import Histogram, Scale
from hlprims.problems.types import MAX_QUANTIZED_TERMS

Array = NDArray[Any]
LEAST_SHARE = 2.0**-20
"""Of a layer's largest weight. Training leaves dead filters, whose own scales would be denormal."""


class _Region:
    """The convolutions that can run in bytes, and the values between them.

    Scales must serve every plan of a model, and every part that PyTorch leaves us. So a value's
    name says only which convolution it leads to, and how. If two have one name, as when a module is
    called twice, they share a range that covers both.
    """

    def __init__(self, graph: Graph) -> None:
        nodes, exact = dict(graph.nodes()), unrounded(graph)
        self.layers = _layers(nodes, exact)
        self.names = {node.inputs[0]: _layer_name(node) for node in self.layers.values()}
        self.inputs = set(self.names)
        self.inner: set[Value] = set()
        """The values that nothing needs as floats."""
        self.readers, after = graph.readers(), set(self.layers)
        for value, node in nodes.items():
            if value.dtype == "float32" and _takes_bytes(node) and not after.isdisjoint(node.reads):
                after.add(value)
        for value in (value for value in reversed(nodes) if value in after and value not in exact):
            readers = [r for r in self.readers[value] if r and self._reads_bytes(r, value)]
            if len(readers) == len(self.readers[value]):
                self.inner.add(value)
                self.names.setdefault(value, self._name(value, readers[0], nodes[readers[0]]))

    def _reads_bytes(self, reader: Value, value: Value) -> bool:
        """An operand that is broadcast, such as a gate, is too small to be worth rounding."""
        assert reader.node
        is_layer = reader in self.layers
        is_operand = reader.node.chain and not (is_layer and reader.node.inputs[0] is value)
        return (is_layer or reader in self.inner) and (
            value.shape == reader.shape or not is_operand
        )

    def _name(self, value: Value, reader: Value, node: Node) -> int:
        known = _layer_name(node) if reader in self.layers else self.names[reader]
        return _digest(known, node.origins[-1:], node.reads.index(value))


class Observer:
    """As a pass it adds outputs to a graph. `record` takes the outputs of a run."""

    dtype = "float32"

    def __init__(self) -> None:
        self._histograms = defaultdict[int, Histogram](Histogram)
        self._channels: dict[int, tuple[Any, int]] = {}
        """For the input of a convolution, each channel's sum, and the number of its terms."""

    def __call__(self, graph: Graph) -> None:
        region = _Region(graph)
        for value in region.inputs:
            self._channels.setdefault(region.names[value], (0, 0))
        # Convolutions leave their results with the channels last, so those are not copied.
        maps = (ops.transpose(v, channels_last(v.ndim)) if v.ndim > 2 else v for v in region.names)
        # Plans differ in what they have, so each says what its own outputs are.
        graph.outputs = [*graph.outputs, *maps, constant([0, *region.names.values()], np.int64)]

    def record(self, outputs: Sequence[Array]) -> Sequence[Array]:
        """Return the outputs that the graph had before."""
        names = outputs[-1].tolist()[1:]
        start = len(outputs) - len(names) - 1
        for name, x in zip(names, outputs[start:], strict=False):
            self._histograms[name].add(x)
            if name in self._channels:
                (sums, count), rows = self._channels[name], x.reshape(-1, x.shape[-1])
                with np.errstate(invalid="ignore"):
                    self._channels[name] = sums + rows.sum(0, float), count + len(rows)
        return outputs[:start]

    def calibration(self) -> "Calibration":
        scales = {name: scale for name, h in self._histograms.items() if (scale := h.scale())}
        channels = self._channels.items()
        return Calibration(scales, {k: sums / n for k, (sums, n) in channels if k in scales})


@dataclass(frozen=True, eq=False)
class Calibration:
    """As a pass it inserts the pairs. What the samples never reached stays as it is."""

    scales: Mapping[int, Scale]
    means: Mapping[int, Array]
    """Of each channel that a convolution reads."""
    dtype = "int8"

    def __call__(self, graph: Graph) -> None:
        region, scales, copies = _Region(graph), dict[Value, Scale](), dict[Value, Value]()
        for value, node in graph.nodes():
            if (
                value in region.layers
                and (name := region.names[x := node.inputs[0]]) in self.scales
            ):
                if x not in scales and x not in copies:
                    copies[x] = _rounded(x, self.scales[name], node)
                node.inputs = [copies.get(x, x), *_parameters(node, self.means[name])]
            if value not in region.inner:
                continue
            first, *others = {scales.get(read) for read in node.reads}
            inherited = first if _stays_in_range(node) and not others else None
            reader, *more = region.readers[value]
            is_part = reader and isinstance(reader.op, Concat) and not more  # That rounds it.
            if scale := inherited or (not is_part and self.scales.get(region.names[value])):
                scales[value] = scale
                if not (inherited and only_selects(node)):
                    value.node = _rounded(replace(value), scale, node).node


def _layers(nodes: Mapping[Value, Node], exact: set[Value]) -> dict[Value, Node]:
    """One in front of a jump may give whole numbers, unless its input is already rounded."""
    found, rounded = dict[Value, Node](), set[Value]()
    for value, node in nodes.items():
        follows = not rounded.isdisjoint(node.reads)
        if _is_layer(node) and (follows or not (value in exact or is_jump(node))):
            found[value] = node
        if follows or value in found:
            rounded.add(value)
    return found


def _is_layer(node: Node) -> bool:
    if not isinstance(node.op, Convolution) or node.inputs[0].data is not None:
        return False
    x, weights, *_ = node.inputs
    if any(each.data is None or each.dtype != "float32" for each in node.inputs[1:]):
        return False
    assert weights.data is not None
    channels = weights.shape[_output_axis(node)]
    return (
        not x.scale
        and 0 < weights.size < MAX_QUANTIZED_TERMS * channels
        and 1e-30 < abs(weights.data).max() < np.inf
    )


def _output_axis(layer: Node) -> int:
    return 0 if isinstance(layer.op, Conv) else 1


def _takes_bytes(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return all(link.is_post_op for link in node.chain)
    return _stays_in_range(node)


def _stays_in_range(node: Node) -> bool:
    is_linear = isinstance(node.op, Resize) and node.op.mode == "linear"
    return is_linear or isinstance(node.op, Concat | AvgPool) or only_selects(node)


def _layer_name(layer: Node) -> int:
    """PyTorch's functions have only their module's name, so some of the weights count too."""
    weights, op = layer.inputs[1].data, layer.op
    assert weights is not None and isinstance(op, Convolution)
    sample = weights.flat[:: weights.size // 64 | 1].tobytes()
    return _digest([origin.layer for origin in layer.origins[:1]], weights.shape, op.groups, sample)


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def _rounded(x: Value, scale: Scale, owner: Node) -> Value:
    made = ops.dequantize(ops.quantize(x, *scale, "uint8"), *scale)
    name_nodes([made], *(origin._replace(operation="cast") for origin in owner.origins[:1]))
    return made


def _parameters(layer: Node, means: Array) -> list[Value]:
    """Return the weights with a scale for each output channel, and the bias that goes with them."""
    _, weights, *bias = layer.inputs
    w, axis = weights.data, _output_axis(layer)
    assert w is not None
    largest = abs(w).max(tuple(a for a in range(w.ndim) if a != axis), keepdims=True)
    steps = np.maximum(largest, largest.max() * LEAST_SHARE) / 127
    whole = np.rint(w / steps)
    stored = Quantized(whole.astype(np.int8), steps.ravel(), 0, axis)
    if isinstance(op := layer.op, Conv):
        # Inputs seldom average 0, so rounding a filter shifts all its results alike.
        errors = (whole * steps - w).reshape(op.groups, -1, w.shape[1], w[0, 0].size).sum(3)
        shift = (errors @ means.reshape(op.groups, -1, 1)).ravel()
        bias = [constant((bias[0].data if bias else 0) - shift, np.float32)]
    return [replace(weights, bytes=stored), *bias]
