"""Attention."""

import math

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.generators.job import Job
from hlprims.ops import strided
from hlprims.ops.attention.reference import attention
from hlprims.ops.options import DTYPE
from hlprims.problems import notation
from hlprims.problems.attention import Attention
from hlprims.problems.checks import one_of
from hlprims.problems.tensor import Digit, Layout, Tensor
from hlprims.problems.types import FLOATS
from hlprims.schedules.attention.rows import AttentionRowSchedule
from hlprims.schedules.attention.tiles import AttentionSchedule


def _parse(
    text: str, dtype: str, packed: bool, causal: bool, scale: str, boolean: bool
) -> Attention:
    """Read the shapes of q, k, v and any mask. A missing k or v repeats the one before it."""
    shapes = [notation.parse_shape(part) for part in text.split(":")]
    if len(shapes) > 4 or (packed and min(map(len, shapes[:3])) < 3):
        raise ValueError(
            "expected q[:k[:v[:mask]]], such as 1x12x197x64 or 1x32x1x128:1x8x2048x128"
        )
    q, k, v = (
        Tensor(
            name, shape, _projection(shape) if packed else "plain", one_of("dtype", dtype, FLOATS)
        )
        for name, shape in zip("qkv", shapes[:3] + shapes[-1:] * 2, strict=False)
    )
    mask = (
        Tensor("mask", shapes[3], dtype="bool" if boolean else dtype) if len(shapes) == 4 else None
    )
    return Attention.of(q, k, v, mask, causal, float(scale) if scale else None)


def _projection(shape: tuple[int, ...]) -> Layout:
    """Return the layout of a third of (..., L, 3, heads, D)."""
    *stack, heads, rows, columns = range(len(shape))
    pitch = 3 * shape[heads] * shape[columns]
    return (*map(Digit, stack), Digit(rows, pitch=pitch), Digit(heads), Digit(columns))


def _sample(problem: Attention, rng: Random) -> Sample:
    """Scores have a spread of about 2, so that many keys count and a few lead."""
    arrays = small_integers(problem, rng)
    spread = abs(problem.scale) * math.sqrt(problem.q.shape[-1]) or 1
    arrays["q"] = (arrays["q"] * 2.0 ** -round(2 + math.log2(spread))).astype(problem.q.dtype)
    return arrays


def _tolerance(job: Job) -> float:
    return max(strided.rounding(job), 1e-5)


ATTENTION = register(
    Primitive(
        "attention",
        (AttentionRowSchedule, AttentionSchedule),
        _parse,
        attention,
        {
            "dtype": DTYPE,
            "packed": Option(False, "q, k and v each lie in a projection (..., L, 3, heads, D)"),
            "causal": Option(False, "a query sees only the keys up to its own place"),
            "scale": Option("", "the factor of the scores (default: 1 / sqrt(D))"),
            "boolean": Option(False, "the mask says where to attend, and is not added"),
        },
        sample=_sample,
        tolerance=_tolerance,
    )
)
