"""The product by weights of a few bits. Only models call it."""

from collections.abc import Sequence

import numpy as np

from hlprims.engine.registry import Option, Primitive, Random, Sample, register, small_integers
from hlprims.generators.job import Job
from hlprims.ops.low_bit_gemm.reference import low_bit_gemm
from hlprims.ops.options import POST, with_last_place
from hlprims.problems import post as posts
from hlprims.problems import scalar
from hlprims.problems.gemm import parse_shapes
from hlprims.problems.low_bit_gemm import LowBitGemm
from hlprims.schedules.gemm.low_bit import LowBitPanelSchedule, LowBitSchedule


def _parse(
    text: str, bits: str, block: str, zero_points: bool, round_a: bool, post: Sequence[str]
) -> LowBitGemm:
    problem = LowBitGemm.of_shapes(*parse_shapes(text), int(bits), int(block), zero_points, round_a)
    return problem.with_post(posts.parse(post, problem.y, problem.a))


def _sample(problem: LowBitGemm, rng: Random) -> Sample:
    arrays, shape = small_integers(problem, rng), (problem.b.shape[1], problem.blocks)
    blocks = rng.integers(0, 2**32, (*shape, problem.pitch), np.uint32)
    numbers = [rng.choice([-1, 0.5, 1, 2], shape), rng.integers(0, 2**problem.bits, shape)]
    for place, each in zip(range(problem.words, problem.pitch), numbers, strict=False):
        blocks[..., place] = each.astype(np.float32).view(np.uint32)
    if problem.rounds_a:
        # A step of 1 keeps the sums exact, and one of 2 also makes ties.
        tops = arrays["a"][:, :: problem.block]
        tops[...] = rng.choice([-254, -127, 127, 254], tops.shape)
    return arrays | {"blocks": blocks.reshape(problem.weights.shape)}


@with_last_place
def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, LowBitGemm)
    return 0 if scalar.is_exact(job.problem.post) else 1e-5


LOW_BIT_GEMM = register(
    Primitive(
        "low_bit_gemm",
        (LowBitPanelSchedule, LowBitSchedule),
        _parse,
        low_bit_gemm,
        {
            "bits": Option("4", "the bits of a weight: 2, 4 or 8"),
            "block": Option("32", "the terms that share a scale, a multiple of 16"),
            "zero_points": Option(False, "give each block a zero point too"),
            "round_a": Option(False, "round each block of a to int8"),
            "post": POST,
        },
        weights=("blocks",),
        sample=_sample,
        tolerance=_tolerance,
    )
)
