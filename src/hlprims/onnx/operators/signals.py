"""Fourier transforms, their windows, and the mel scale."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from hlprims.graph import fourier, ops
from hlprims.graph.fourier import Complex
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary
from hlprims.onnx.operators.table import OPERATORS, Fixed, Known, ints, operator
from hlprims.problems import guards
from hlprims.problems.checks import axis_of

ABOVE_ZERO = 2.0**-126
"""What STFT gives for an imaginary part of 0. Vocoders take each bin's phase, and the atan2 that
PyTorch exports is wrong on the real axis: NaN at 0, and -pi where the model was trained on pi."""


@operator("DFT")
def _dft(
    x: Value,
    dft_length: Known = None,
    axis: Known = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    (along,) = ints(axis) or [-2 if opset >= 20 else 1]
    if (along := axis_of(along, x.ndim)) == x.ndim - 1:
        raise ValueError("the last axis holds the real and imaginary parts, and is no signal")
    signal, given = _complex(x).map(ops.swap, along, -1), x.shape[along]
    is_real = inverse and onesided
    length = _positive("its length", ints(dft_length) or [2 * given - 2 if is_real else given])
    if is_real:
        # Each frequency but the first and the middle one stands for its mirror image too.
        signal = signal.map(ops.cut, -1, slice(length // 2 + 1))
        twice = binary("mul", ops.arange(signal.real.shape[-1]), 2)
        is_paired = ops.cast(binary("less", 0, binary("mod", twice, length)), signal.real.dtype)
        signal = signal.map(partial(binary, "mul"), binary("add", is_paired, 1))
    signal = signal.map(ops.pad, [*[(0, 0)] * (x.ndim - 2), (0, length - signal.real.shape[-1])])
    count = length // 2 + 1 if onesided and not inverse else length
    y = fourier.transform(signal, count, 1 if inverse else -1)
    if inverse:
        y = y.map(partial(binary, "div"), ops.cast(ops.literal(length), y.real.dtype))
    return _joined((Complex(y.real) if is_real else y).map(ops.swap, along, -1), x.dtype)


@operator("STFT")
def _stft(
    x: Value,
    frame_step: Known,
    window: Value | None = None,
    frame_length: Known = None,
    *,
    onesided: int = 1,
) -> Value:
    if x.ndim not in (2, 3):
        raise ValueError(f"it takes a batch of signals, and not shape {x.shape}")
    signal, samples = _complex(x) if x.ndim == 3 else Complex(_widened(x)), x.shape[1]
    step = _positive("its step", ints(frame_step))
    length = _positive("a frame", ints(frame_length) or [window.size if window else samples])
    if window and not guards.agree(window.shape, [length]):
        raise ValueError(f"its window has shape {window.shape}, and its frames {length} samples")
    if samples < length:
        raise ValueError(f"its {samples} samples do not fill a frame of {length}")
    starts = ops.unsqueeze(ops.arange((samples - length) // step + 1, 0, step), [1])
    frames = signal.map(ops.take, binary("add", starts, ops.arange(length)), 1)
    frames = frames.map(partial(binary, "mul"), _widened(window)) if window else frames
    real, imaginary = fourier.transform(frames, length // 2 + 1 if onesided else length)
    if imaginary:
        least = constant(ABOVE_ZERO, imaginary.dtype)
        imaginary = ops.where(binary("equal", imaginary, 0), least, imaginary)
    return _joined(Complex(real, imaginary), x.dtype)


def _positive(what: str, given: Sequence[int]) -> int:
    if len(given) != 1 or given[0] < 1:
        raise ValueError(f"{what} must be one positive number, not {list(given)}")
    return given[0]


def _widened(x: Value) -> Value:
    return x if x.dtype == "float64" else ops.cast(x, "float32")


def _complex(x: Value) -> Complex:
    if x.ndim < 2 or (parts := int(x.shape[-1])) not in (1, 2):
        raise ValueError(f"the last axis must have 1 or 2 parts, but the shape is {x.shape}")
    return Complex(*ops.split(_widened(x), -1, [1] * parts)).map(ops.reshape, x.shape[:-1])


def _joined(y: Complex, dtype: str) -> Value:
    return ops.cast(ops.stack([part for part in y if part], -1), dtype)


def _window(
    terms: Sequence[float], size: Known, *, output_datatype: int = 1, periodic: int = 1
) -> Value:
    """It is a sum of cosines, with these factors."""
    if (count := ints(size)[0]) < 0:
        raise ValueError(f"its size is {count}")
    period = ops.cast(ops.literal(count - (not periodic)), "float64")
    turns = binary("div", ops.cast(ops.arange(count), "float64"), period)
    y = constant(terms[0])
    for k, term in enumerate(terms[1:], 1):
        wave = ops.pointwise("cos", binary("mul", turns, 2 * math.pi * k))
        y = binary("add", binary("mul", wave, term), y)
    return OPERATORS["Cast"]([y], {"to": output_datatype})[0]


operator("HannWindow")(partial(_window, (0.5, -0.5)))
operator("HammingWindow", before=29)(partial(_window, (25 / 46, -21 / 46)))
operator("BlackmanWindow")(partial(_window, (0.42, -0.5, 0.08)))


@operator("HammingWindow")
def _hamming_window(
    size: Known,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Value:
    return _window((alpha, -beta), size, output_datatype=output_datatype, periodic=periodic)


@operator("MelWeightMatrix")
def _mel_weight_matrix(
    num_mel_bins: Fixed,
    dft_length: Fixed,
    sample_rate: Fixed,
    lower_edge_hertz: Fixed,
    upper_edge_hertz: Fixed,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners lie on whole bins. As ONNX has it, they stop a step below the top."""
    bands, length, rate = (int(each.item()) for each in (num_mel_bins, dft_length, sample_rate))
    hertz = np.array([lower_edge_hertz.item(), upper_edge_hertz.item()])
    if min(bands, length, rate) < 1 or not 0 <= hertz[0] <= hertz[1]:
        raise ValueError("its counts must be positive, and its edges in order")
    if (length + 1) * hertz[1] // rate > length // 2:
        raise ValueError(f"its upper edge of {hertz[1]} Hz is over half the rate of {rate}")
    ops.check_folded((length // 2 + 1, bands))
    low, high = 2595 * np.log10(1 + hertz / 700)
    mels = np.linspace(low, high, bands + 2, endpoint=False)
    corners = (length + 1) * (700 * (10 ** (mels / 2595) - 1)) // rate
    bins, centres = np.arange(length // 2 + 1)[:, None], corners[1:-1]
    widths = np.where(bins < centres, centres - corners[:-2], corners[2:] - centres)
    weights = (1 - abs(bins - centres) / widths.clip(1)).clip(0)
    return OPERATORS["Cast"]([constant(weights)], {"to": output_datatype})[0]
