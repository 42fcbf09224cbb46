"""Matrix products, plain and blocked."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hlprims.engine.registry import Option, Primitive, register
from hlprims.generators.job import Job
from hlprims.ops.gemm.reference import blocked_gemm, gemm
from hlprims.ops.options import POST, PRECISION, SCALES, in_integers, with_last_place
from hlprims.problems import post as posts
from hlprims.problems import scalar, types
from hlprims.problems.blocked_gemm import BlockedGemm
from hlprims.problems.checks import one_of, whole
from hlprims.problems.gemm import DTYPES, RESULT_TYPES, Gemm, factors, parse_shapes
from hlprims.problems.tensor import Digit, Tensor, ceil_div
from hlprims.schedules.gemm.dots import DotSchedule
from hlprims.schedules.gemm.tiles import GemmSchedule


def _number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{name} must be a number, not {text!r}") from None


def _parse(
    text: str,
    dtype: str,
    alpha: str,
    beta: str,
    transposed: str,
    constant_b: bool,
    bias: bool,
    post: Sequence[str],
    scales: str,
    precision: str,
) -> Gemm:
    if not set(transposed) <= set("aby"):
        raise ValueError(f"transposed must be some of the letters a, b and y, not {transposed!r}")

    def stored(tensor: Tensor) -> Tensor:
        axes = tuple(map(Digit, range(len(tensor.shape))))
        turned = tensor.name in transposed
        return replace(tensor, layout=axes[:-2] + axes[-2:][::-1]) if turned else tensor

    dtypes = one_of("dtype", dtype, DTYPES), types.weight_type(dtype)
    a, b = map(Tensor, "ab", parse_shapes(text), ["plain"] * 2, dtypes)
    a, b = types.described(a, b, scales, len(b.shape) - 1 if len(b.shape) > 1 else None)
    problem = Gemm.of(stored(a), stored(b), constant_b).with_precision(precision)
    problem = replace(problem, y=stored(problem.y))
    y, scale = problem.y, _number("beta", beta)
    c = Tensor("c", y.shape[-1:]) if bias else replace(y, name="c") if scale else None
    problem = problem.scaled(_number("alpha", alpha), scale or float(bias), c)
    return problem.with_post(posts.parse(post, y, a))


def _parse_blocked(text: str, dtype: str, alpha: str, beta: str, blocks: str) -> BlockedGemm:
    a, b = parse_shapes(text)
    if len(a) != 2 or len(b) != 2 or a[1] != b[0]:
        raise ValueError("expected two matrices, MxK:KxN")
    if not re.fullmatch(r"[0-9]+(x[0-9]+x[0-9]+)?", blocks):
        raise ValueError(f"blocks must be one size or three, such as 32x64x32, not {blocks!r}")
    bm, bn, bk = ([whole("a block", int(size), 1) for size in blocks.split("x")] * 3)[:3]
    result = RESULT_TYPES[one_of("dtype", dtype, RESULT_TYPES)]
    scales = factors(_number("alpha", alpha), _number("beta", beta), True, result)
    counts = (ceil_div(a[0], bm), ceil_div(b[1], bn), ceil_div(a[1], bk))
    return BlockedGemm(counts, (bm, bn, bk), dtype, bool(scales[1]), *scales, dynamic=())


@with_last_place
def _tolerance(job: Job) -> float:
    assert isinstance(job.problem, Gemm)
    if job.problem.rounded_to:
        return in_integers(job, job.problem.k, max(abs(job.problem.alpha), 1))
    scales = (job.problem.alpha, job.problem.beta)
    exact = scalar.is_exact(job.problem.post) and all(float(v).is_integer() for v in scales)
    return 0 if exact else 1e-14 if job.problem.y.dtype == "float64" else 1e-5


_OPTIONS = {
    "dtype": Option("float32", f"the type of a and b: {', '.join(RESULT_TYPES)}"),
    "alpha": Option("1", "the factor of the product"),
    "beta": Option("0", "the factor of c"),
}

GEMM = register(
    Primitive(
        "gemm",
        (DotSchedule, GemmSchedule),
        _parse,
        gemm,
        {
            **_OPTIONS,
            "dtype": Option("float32", f"the type of a: {', '.join(DTYPES)}"),
            "transposed": Option("", 'which of a, b and y are column-major, such as "b" or "ay"'),
            "constant_b": Option(False, "pack b beforehand, as in a fully connected layer"),
            "bias": Option(False, "add a c that is one row"),
            "post": POST,
            "scales": SCALES,
            "precision": PRECISION,
        },
        # Unless the problem says that b is constant, a kernel packs it at each call.
        weights=("b",),
        tolerance=_tolerance,
    )
)

BLOCKED_GEMM = register(
    Primitive(
        "blocked_gemm",
        (GemmSchedule,),
        _parse_blocked,
        blocked_gemm,
        {**_OPTIONS, "blocks": Option("32", "bm, bn and bk, as one size or such as 32x64x32")},
        tolerance=_tolerance,
    )
)
