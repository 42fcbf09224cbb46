"""Convolution and its two backward passes."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from hlprims.problems import activations, dims, notation, scalar, types
from hlprims.problems import post as posts
from hlprims.problems import window as windows
from hlprims.problems.caching import cached_property
from hlprims.problems.checks import one_of
from hlprims.problems.problem import LONG_SUM, Problem
from hlprims.problems.tensor import LAYOUTS, Quantization, Tensor, ceil_div
from hlprims.problems.window import Axis, Window

FILTER_LAYOUTS = ("plain", "channels_last")
DTYPES = (*types.FLOATS, *types.BYTES)
PRECISIONS = ("float32", "int16")
LARGE_BATCH = 8
TYPICAL_SAMPLES = 500
"""The outputs to plan for in a recording of any length, which is far longer than a map is wide."""


@dataclass(frozen=True)
class ConvGeometry(Problem):
    """What the passes of one convolution have in common."""

    in_channels: int
    out_channels: int
    window: Window
    groups: int = 1
    layout: str = "plain"
    filter_layout: str = field(default="plain", kw_only=True)
    dtype: str = field(default="float32", kw_only=True)
    """Of the feature maps that are read."""
    is_usual_size: bool = field(default=False, kw_only=True, repr=False, compare=False)
    """Whether dynamic sizes will be near these, as deep in a network, where maps are small."""

    def __post_init__(self) -> None:
        one_of("layout", self.layout, LAYOUTS)
        one_of("the layout of the weights", self.filter_layout, FILTER_LAYOUTS)
        for side, channels in (("input", self.in_channels), ("output", self.out_channels)):
            if channels < 1:
                raise ValueError(f"there are no {side} channels; only the batch may be empty")
            if channels % self.groups:
                raise ValueError(f"groups={self.groups} must divide the {channels} {side} channels")
        windows.check(self.window)
        self.check_sizes()

    @classmethod
    def parse(cls, text: str, layout: str) -> Self:
        keys = ("g", "mb", "ic", "oc", *notation.WINDOW_KEYS)
        given = notation.parse_entries(text, keys, required=("ic", "oc"))
        window = notation.parse_window(given)
        groups, batch = given.get("g", 1), given.get("mb", 2)
        return cls(given["ic"], given["oc"], window, groups, layout, batch=batch)

    def __str__(self) -> str:
        groups = f"g{self.groups}" if self.groups > 1 else ""
        channels = f"ic{self.in_channels}oc{self.out_channels}"
        shape = f"{groups}mb{self.batch}{channels}_{notation.format_window(self.window)}"
        data, weights = self.factors
        return " ".join([shape, self.layout, *types.words(data, weights, self.rounded_to)])

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def flops(self) -> int:
        results = self.batch * self.out_channels * math.prod(windows.out_shape(self.window))
        return 2 * results * self.group_inputs * windows.taps(self.window)

    def src(self, name: str) -> Tensor:
        shape = (self.batch, self.in_channels, *windows.in_shape(self.window))
        return Tensor(name, shape, self.layout, self.dtype, windows.labels(self.window, "i"))

    def dst(self, name: str) -> Tensor:
        shape = (self.batch, self.out_channels, *windows.out_shape(self.window))
        return Tensor(name, shape, self.layout, self.dtype, windows.labels(self.window, "o"))

    def filters(self, name: str) -> Tensor:
        shape = (self.out_channels, self.group_inputs, *windows.kernel_shape(self.window))
        return Tensor(name, shape, self.filter_layout, self.dtype)

    def resized(self, sizes: Mapping[str, int]) -> Self:
        window = windows.resized(self.window, sizes)
        return replace(self, window=window, batch=sizes.get("mb", self.batch))

    @property
    def pointwise(self) -> bool:
        """Whether each pixel depends on itself alone, so that an image's shape is of no account."""
        return all(axis.pointwise for axis in self.window)

    @property
    def is_row(self) -> bool:
        """Whether an image is always a single row, as a recording is."""
        return "ih" not in self.dynamic and all(axis.size == 1 for axis in self.window[-2:-1])

    def with_dynamic_sizes(self) -> Self:
        return replace(self, dynamic=self.dynamic + windows.size_labels(self.window))

    def planned(self) -> Self:
        # Winograd's larger weights repay themselves sooner over a batch.
        nominal, sizes = self.nominal(), {"mb": LARGE_BATCH if self.batch >= LARGE_BATCH else 1}
        if self.is_usual_size:
            axes = zip("dhw", nominal.window, self.canonical().window, strict=True)
            sizes |= {f"i{name}": min(a.size, b.size) for name, a, b in axes}
        return nominal.resized(sizes)

    def _typical(self, label: str) -> int:
        outputs = windows.TYPICAL_OUTPUTS
        if self.is_row and (self.pointwise or label == "iw"):
            outputs = outputs**2 if self.pointwise else TYPICAL_SAMPLES
        return windows.typical_size(self.window, label, outputs)

    def canonical(self) -> Self:
        return replace(self, **self._reshaped(self._is_flat()))

    def _is_flat(self) -> bool:
        """Whether the canonical form has each feature map as one long row."""
        return self.pointwise

    def _reshaped(self, flat: bool) -> dict[str, Any]:
        """Return the fields of the canonical form, in which a flat image is one long row."""
        fields: dict[str, Any] = {"window": windows.lifted(self.window)}
        if 1 in (self.group_inputs, windows.taps(self.window)):
            fields["filter_layout"] = "plain"
        if not flat:
            return fields
        sizes = windows.size_labels(self.window)
        dynamic = tuple(label for label in self.dynamic if label not in sizes)
        row = (Axis(math.prod(windows.in_shape(self.window))),)
        if dynamic != self.dynamic:
            dynamic += windows.size_labels(row)
        return fields | {"window": windows.lifted(row), "dynamic": dynamic}


@dataclass(frozen=True)
class DataPass(ConvGeometry):
    """A pass from activations to activations: forward, or backward to the data."""

    bias: bool = False
    post: scalar.Expression = ()
    out_layout: str | None = None
    """Where it differs from the input's."""
    weight_dtype: str = field(default="float32", kw_only=True)
    bias_dtype: str = field(default="float32", kw_only=True)
    quantization: Quantization | None = field(default=None, kw_only=True)
    """That of the weights. If they have one, the input is quantised too."""
    keeps_rows: bool = field(default=False, kw_only=True)
    """Whether even a pointwise layer sees its image as rows."""
    precision: str = field(default="float32", kw_only=True)

    output_axis: ClassVar[int]
    """The axis of the weights that counts the result's channels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        posts.check(self.post, self.outputs[0])
        types.check_factors(*self.factors, self.terms)
        types.check_scale_axis(self.factors[1], self.output_axis)

    def filters(self, name: str) -> Tensor:
        return replace(super().filters(name), dtype=self.weight_dtype)

    @cached_property
    def factors(self) -> tuple[Tensor, Tensor]:
        data, weights = self._ends[0], self.filters("w")
        if not self.quantization:
            return data, weights
        # With groups, the scales of a transposed convolution repeat, and so are never overread.
        channels = self._ends[1].label(1) * (self.output_axis == 0 or self.groups == 1)
        labels = ("",) * self.output_axis + (channels,)
        return types.quantized(data), replace(
            weights, labels=labels, quantization=self.quantization
        )

    @property
    @abstractmethod
    def terms(self) -> int:
        """The most products in a sum."""

    def typed(self, data: Tensor, weights: Tensor, bias: str = "") -> Self:
        """Return the problem in the types of these tensors. Only a bfloat16 bias is a choice."""
        types.check_factors(data, weights, self.terms)
        usual = "int32" if types.result_type(data) == "int32" else "float32"
        return replace(
            self,
            dtype=data.dtype,
            weight_dtype=weights.dtype,
            bias_dtype=bias if bias == data.dtype == "bfloat16" else usual,
            quantization=weights.quantization,
        )

    def with_precision(self, precision: object) -> Self:
        sides = [self.group_inputs, self.group_outputs]
        if windows.taps(self.window) > 1:
            sides[self.output_axis] //= 2  # Each tap's sums are rescaled, which takes more terms.
        name = types.precision_for(self.factors[0], precision, PRECISIONS, sides)
        return replace(self, precision=name)

    @property
    def rounded_to(self) -> str:
        return self.precision * (self.precision != "float32")

    def with_post(self, post: scalar.Expression) -> Self:
        return replace(self, post=post, dynamic=self.dynamic + posts.batch_labels(post))

    @property
    @abstractmethod
    def forward(self) -> "Conv":
        """The forward convolution that has the same loops, for the schedules to plan by."""

    def _sums_are_long(self) -> bool:
        return self.dtype in types.FLOATS and not self.rounded_to and self.terms > LONG_SUM

    @property
    def phases(self) -> int:
        """How many such convolutions are interleaved along a row of the result."""
        return 1

    @property
    @abstractmethod
    def _ends(self) -> tuple[Tensor, Tensor]:
        """The feature maps that are read and those that are written."""

    def _inputs(self) -> tuple[Tensor, ...]:
        (result,) = self.outputs
        bias = Tensor("bias", result.shape[1:2], "plain", self.bias_dtype, result.labels[1:2])
        return (*self.factors, *[bias] * self.bias, *posts.operands(self.post, result))

    def _outputs(self) -> tuple[Tensor, ...]:
        layout, dtype = self.out_layout or self.layout, types.result_type(self.factors[0])
        return (scalar.finished(self.post, replace(self._ends[1], layout=layout, dtype=dtype)),)

    def __str__(self) -> str:
        to = [f"to {self.out_layout}"] if self.out_layout else []
        return " ".join([super().__str__(), *to, *["bias"] * self.bias, *map(str, self.post)])

    def resized(self, sizes: Mapping[str, int]) -> Self:
        window = windows.resized(self.window, sizes)
        post = posts.resized(self.post, {**sizes, **windows.out_sizes(window)})
        return replace(self, window=window, batch=sizes.get("mb", self.batch), post=post)

    @property
    def row_axis(self) -> int:
        return -2

    @property
    def row_halo(self) -> int:
        return self.forward.window[-2].halo

    def with_rows(self) -> Self:
        return replace(self, keeps_rows=True)

    def _is_flat(self) -> bool:
        if self.keeps_rows:
            return False
        # An operand that varies along one axis only needs the image to keep its shape.
        (result,), rank = self.outputs, 2 + len(self.window)
        axes = [
            a for a in range(2, rank) if result.shape[a] != 1 or result.label(a) in self.dynamic
        ]
        operands = [posts.aligned(op, rank) for op in self.post if op.operand]
        return self.pointwise and all(len({not t.label(a) for a in axes}) < 2 for t in operands)

    def canonical(self) -> Self:
        flat, rank = self._is_flat(), 2 + len(self.window)
        post = posts.reshaped(
            self.post, rank, activations.flattened if flat else activations.lifted
        )
        return replace(self, post=post, **self._reshaped(flat))


@dataclass(frozen=True)
class Conv(DataPass):
    output_axis: ClassVar[int] = 0

    @property
    def terms(self) -> int:
        return self.group_inputs * windows.taps(self.window)

    @property
    def forward(self) -> "Conv":
        return self

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        return self.src("x"), self.dst("y")


@dataclass(frozen=True)
class ConvBackwardData(DataPass):
    """The geometry is that of the forward pass, whose outputs are read and inputs written."""

    transposed: bool = False
    """Whether the feature maps are called x and y, as `conv_transpose` does, and not dy and dx."""

    output_axis: ClassVar[int] = 1

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        source, result = ("x", "y") if self.transposed else ("dy", "dx")
        return self.dst(source), self.src(result)

    @property
    def phases(self) -> int:
        return self.window[-1].stride

    @property
    def terms(self) -> int:
        # An element lies under no more windows than there are, if that is known.
        is_free = not {*self.dynamic}.isdisjoint(windows.size_labels(self.window))
        taps = (dims.minimum(_phase(a).kernel, a.kernel if is_free else a.out) for a in self.window)
        return self.group_outputs * math.prod(taps)

    @property
    def widest_row(self) -> Axis:
        """The row, with the largest stride that means the same: any does, for a single window."""
        row = self.window[-1]
        if row.out > 1 or "iw" in self.dynamic:
            return row
        return replace(row, stride=max(row.before + row.size, row.extent), same="")

    @property
    def row_windows(self) -> range:
        """The windows that may hold any of the first `stride` elements of that row."""
        row = self.widest_row
        if row.out == 1 and "iw" not in self.dynamic:
            return range(1)
        first = ceil_div(row.before - row.extent + 1, row.stride)
        return range(first, (row.before + row.stride - 1) // row.stride + 1)

    @cached_property
    def forward(self) -> Conv:
        window = (*map(_rows_reversed, self.window[:-1]), _phase(self.window[-1]))
        dynamic = tuple(label for label in self.dynamic if not label.endswith("_mb"))
        conv = Conv(self.out_channels, self.in_channels, window, self.groups, self.layout)
        # It has no scales: its window may hold more taps than a sum does, past their limit.
        weights = types.weight_type(self.dtype)
        conv = replace(conv, dtype=self.dtype, weight_dtype=weights, out_layout=self.out_layout)
        return replace(conv, batch=self.batch, dynamic=dynamic, precision=self.precision)


@dataclass(frozen=True)
class ConvBackwardWeights(ConvGeometry):
    def _sums_are_long(self) -> bool:
        """Of the pixels that are known when compiling. Any other sum is cut into runs."""
        return "iw" not in self.dynamic and math.prod(windows.out_shape(self.window)) > LONG_SUM

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return self.src("x"), self.dst("dy")

    def _inputs(self) -> tuple[Tensor, ...]:
        return self.factors

    def _outputs(self) -> tuple[Tensor, ...]:
        return self.filters("dw"), Tensor("db", (self.out_channels,), dtype=self.dtype)


def _phase(axis: Axis) -> Axis:
    """Return the unstrided window that gives every stride-th element of the axis's gradient."""
    common = math.gcd(axis.stride, axis.dilation)
    kernel = ceil_div(axis.kernel, axis.stride // common)
    before = (axis.extent - 1 - axis.before) // axis.stride
    phase = Axis(axis.out, kernel, 1, axis.dilation // common, before)
    return replace(phase, after=ceil_div(axis.size, axis.stride) - phase.out)


def _rows_reversed(axis: Axis) -> Axis:
    """Return a window with the taps of one phase, and an output for the elements of all."""
    phase = _phase(axis)
    return replace(phase, after=phase.after + axis.size - phase.out)


def channel_run(channels: int) -> int:
    """Return the channels that stay together past the end of a group, so that they load as one."""
    return math.gcd(channels, 16) if channels % 4 == 0 else 1
