"""Seeded random problems of every primitive, with their targets and knobs."""

import contextlib
import dataclasses
import math
import random

from support import LAYOUTS, runnable

from hlprims.engine.recipe import Recipe, host_target
from hlprims.engine.registry import PRIMITIVES
from hlprims.problems import grid_sample, sizes
from hlprims.problems.resize import COORDINATES, ROUNDINGS
from hlprims.problems.winograd import unsupported_reason
from hlprims.runtime import cpu
from hlprims.schedules import PolyphaseSchedule

MAX_FLOPS = 2e8
MAX_BYTES = 4 << 20
"""These keep the NumPy reference quicker than the compiler."""

ISAS = [*cpu.isas_of("x86_64"), "avx2", "avx512_bf16"]
OPTIONS = {
    "layout": [*LAYOUTS, *LAYOUTS, "cba", "bac", "dbca", "acbd"],
    "to": [*LAYOUTS, *LAYOUTS, "cab", "badc"],
    "filters": ["plain", "channels_last"],
    "post": [
        *(["relu"], ["add", "relu"], ["sum"], ["clip(-9,9)", "abs"], ["prelu"], ["round"]),
        *(["relu", "quantize(0.5,3)"], ["add", "quantize(2,-7,int8)"], ["sum", "quantize(1,99)"]),
    ],
    "dtype": ["float32", "float32", "bfloat16", "float64", "int16", "uint8", "uint8", "int8"],
    "scales": ["channel", "channel", "tensor", "asymmetric"],
    "axis": ["0", "1", "-1", "-1", "2", "0,2", "2,3", "1,2"],
    "groups": ["2", "3", "4", "8", "32"],
    "kind": ["sum", "mean", "max", "min"],
    "mode": ["nearest", "linear", "cubic"],
    "cell": ["lstm", "gru"],
    "padding": grid_sample.PADDINGS,
    "coordinates": [*COORDINATES, *grid_sample.COORDINATES],
    "rounding": ROUNDINGS,
    "sampling_ratio": ["1", "2"],
    "divisor": ["include_padding", "exclude_padding", "window"],
    "indices": ["window", "plane"],
    "method": ["max", "bilinear"],
    "edges": ["exact", "float"],
    "transposed": ["a", "b", "ab", "y", "aby"],
    "alpha": ["2", "-1"],
    "beta": ["1", "3"],
    "blocks": ["8", "16", "4x12x6"],
    "bits": ["2", "4", "4", "8"],
    "block": ["16", "32", "48", "128"],
}


def channels(rng):
    """Mostly a few, since those meet the ends of tiles, and sometimes a real layer's."""
    usual = [24, 31, 32, 33, 40, 48, 64, 65, 96, 128, 200, 256, 512, 1024]
    return rng.choice([rng.randint(1, 20), rng.randint(1, 20), rng.choice(usual)])


def axis(rng, rank, unit):
    """Return the size, kernel, stride, gap and pads. `unit` is an axis that Winograd can take."""
    kernel = rng.randint(1, 5 if unit or rank == 3 else rng.choice([3, 5, 5, 12]))
    stride = 1 if unit else rng.choice([1, 1, 1, 2, 2, 3, 4, kernel])
    gap = 0 if unit else rng.choice([0, 0, 0, 0, 1, 3])
    extent = (kernel - 1) * (gap + 1) + 1
    before = rng.choice([0, extent // 2, rng.randint(0, extent)])
    after = rng.choice([before, before, rng.randint(0, extent)])
    size = rng.randint(1, rng.choice([4, (300, 40, 10)[rank - 1], (40, 20, 6)[rank - 1]]))
    return max(size, extent - before - after), kernel, stride, gap, before, after


def window(rng, unit=False):
    rank = rng.choice([1, 2, 2] if unit else [1, 2, 2, 3])
    square = rng.random() < 0.4 and axis(rng, rank, unit)
    text = ""
    for name in "dhw"[-rank:]:
        size, kernel, stride, gap, before, after = square or axis(rng, rank, unit)
        out = (before + size + after - (kernel - 1) * (gap + 1) - 1) // stride + 1
        entries = zip("ioksdp", (size, out, kernel, stride, gap, before), strict=True)
        text += "".join(f"{key}{name}{value}" for key, value in entries)
    return text


def convolution(rng):
    kind = rng.choice(["dense", "dense", "winograd", "grouped", "depthwise"])
    groups = {"grouped": rng.randint(2, 5), "depthwise": channels(rng)}.get(kind, 1)
    each = (1, rng.choice([1, 1, 2, 3])) if kind == "depthwise" else (channels(rng), channels(rng))
    text = f"g{groups}mb{rng.choice([1, 1, 2, 3, 9])}ic{groups * each[0]}oc{groups * each[1]}"
    algorithm = "winograd" if kind == "winograd" else rng.choice(["direct", "auto"])
    return text + window(rng, kind == "winograd"), algorithm


def attention(rng):
    queries, keys = (rng.randint(1, rng.choice([3, 40, 200, 1200])) for _ in range(2))
    depth, width = (rng.choice([rng.randint(1, 20), 64, 80]) for _ in range(2))
    batch, heads = rng.randint(1, 2), rng.randint(1, 3)
    shapes = [(batch, heads * rng.randint(1, 2), queries, depth)]
    shapes += [(batch, heads, keys, depth), (batch, heads, keys, width)]
    shapes += rng.choice([[], [], [(queries, keys)], [(batch, 1, 1, keys)], [(queries, 1)]])
    return ":".join("x".join(map(str, shape)) for shape in shapes)


def text_and_algorithm(rng, name):
    def some(count, most):
        return [rng.randint(1, most) for _ in range(count)]

    maps = f"mb{rng.randint(1, 3)}ic{channels(rng)}"
    if name.startswith("conv"):
        return convolution(rng)
    if name.startswith("roi"):
        return maps + "ih{}iw{}oh{}ow{}rois{}".format(*some(2, 20), *some(3, 8)), "auto"
    if "pool" in name:
        return maps + window(rng), "auto"
    if name == "resize":
        sides = (
            f"i{k}{rng.randint(1, 20)}o{k}{rng.randint(1, 40)}" for k in "dhw"[rng.randint(0, 2) :]
        )
        return maps + "".join(sides), "auto"
    if name == "grid_sample":
        sides = "".join(f"i{k}{rng.randint(1, 9)}" for k in "dhw"[rng.randint(0, 2) :])
        return maps + sides + f"g{rng.randint(1, 3)}ow{rng.randint(1, 200)}", "auto"
    if name == "recurrence":
        return "{}x{}x{}".format(*some(1, 20), *some(1, 3), *some(1, 24)), "auto"
    if name == "take":
        return "{}x{}x{}:{}".format(
            *some(1, 3), *some(1, 50), rng.choice([1, channels(rng)]), *some(1, 50)
        ), "auto"
    if name == "attention":
        return attention(rng), "auto"
    if "gemm" in name:
        m, k, n = (rng.randint(1, rng.choice([3, 20, 100, 1200])) for _ in range(3))
        stack = rng.choice(["", "", "2x", "3x1x"]) if name == "gemm" else ""
        return f"{stack}{m}x{k}:{rng.choice(['', stack])}{k}x{n}", "auto"
    return "x".join(map(str, [*some(1, 3), channels(rng), *some(rng.randint(1, 3), 20)])), "auto"


def problem_and_algorithm(rng, name):
    """Options that the primitive refuses are left out."""
    primitive, (text, algorithm) = PRIMITIVES[name], text_and_algorithm(rng, name)
    options = {}
    # Bytes take post-ops only once they have scales.
    for key, option in sorted(primitive.options.items(), key=lambda item: item[0] == "post"):
        values = [False, True] if isinstance(option.default, bool) else OPTIONS.get(key)
        if values and rng.random() < (0.3 if key in ("to", "post") else 0.75):
            wider = options | {key: rng.choice(values)}
            try:
                primitive.problem(text, **wider)
            except (TypeError, ValueError):
                continue
            options = wider
    # This is drawn apart, so that the seeds that have shown a fault keep their problems.
    if random.Random(text).random() < 0.4:
        with contextlib.suppress(TypeError, ValueError):
            wider = options | {
                "precision": "int8" if len(text) % 3 == 0 and name == "gemm" else "int16"
            }
            primitive.problem(text, **wider)
            options = wider
    problem = primitive.problem(text, **options)
    return sizes.with_dynamic(problem, rng.random() < 0.3), algorithm


def is_small(problem):
    taps = math.prod(axis.kernel for axis in getattr(problem, "window", ()))
    largest = max(tensor.nbytes for tensor in problem.inputs + problem.outputs)
    return largest <= MAX_BYTES and largest * taps <= 32 * MAX_BYTES


def other_knobs(rng, job):
    """Change some of the job's knobs, to anything that passes their own check."""
    knobs = job.knobs
    for field in dataclasses.fields(knobs):
        if field.type in (int, bool) and rng.random() < 0.3:
            value = rng.choice([False, True] if field.type is bool else [1, 2, 3, 4, 5, 7, 16])
            try:
                changed = dataclasses.replace(knobs, **{field.name: value})
                changed.check(job.problem.nominal(), job.target)
            except ValueError:
                continue
            knobs = changed
    return knobs


def draw_recipe(rng, name, most_flops=MAX_FLOPS):
    while True:
        problem, algorithm = problem_and_algorithm(rng, name)
        is_refused = algorithm == "winograd" and unsupported_reason(problem.canonical())
        if is_small(problem) and problem.flops <= most_flops and not is_refused:
            break
    if name == "conv" and not PolyphaseSchedule.unsupported_reason(problem.canonical()):
        algorithm = rng.choice([algorithm, "polyphase", "polyphase"])
    return Recipe(name, problem, algorithm)


def draw(name, seed):
    """Return a recipe and its job. One in five has other knobs than the rule's."""
    rng = random.Random(f"{name} {seed}")
    recipe, target = draw_recipe(rng, name), rng.choice(ISAS)
    job = runnable(recipe.job(PRIMITIVES[name].weights, host_target(target)))
    if rng.random() < 0.2:
        job = dataclasses.replace(job, knobs=other_knobs(rng, job), origin="at random")
    return recipe, job
