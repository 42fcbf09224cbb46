"""Random problems of every primitive, built as one bundle and run on emulated Arm CPUs.

SEEDS, such as 0:20, says which problems each primitive gets.
"""

import contextlib
import os
import random

import numpy as np
import pytest
from board import CPUS, every_cpu
from random_problems import draw_recipe

from hlprims.bundles import building, manifest
from hlprims.bundles.spec import Kernel, Spec
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.schedules.targets import TARGETS

pytestmark = pytest.mark.arm

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:1").split(":")))
MOST_FLOPS = 4e6

# The dot product takes signed data, so it is uint8 that is shifted, where on x86 it is int8.
PRODUCTS = [
    (
        "conv",
        "ic20oc24ih7iw9kh3ph1",
        {"dtype": "uint8", "scales": "channel", "algorithm": "direct"},
    ),
    ("conv", "ic8oc8ih6kh3ph1", {"dtype": "int8", "algorithm": "winograd"}),
    ("conv", "g20ic20oc20ih7iw9kh3ph1", {"dtype": "uint8", "scales": "channel"}),
    ("gemm", "13x36:36x21", {"dtype": "int8", "constant_b": True}),
    ("gemm", "2x70:70x9", {"dtype": "uint8", "transposed": "b"}),
    ("gemm", "13x36:36x21", {"precision": "int8", "constant_b": True}),
    ("gemm", "13x36:36x33", {"precision": "int16", "constant_b": True}),
    ("low_bit_gemm", "1x70:70x19", {"bits": "4", "round_a": True}),
    ("low_bit_gemm", "9x70:70x19", {"bits": "4", "round_a": True}),
    ("low_bit_gemm", "5x70:70x19", {"bits": "8", "round_a": True, "zero_points": True}),
    ("low_bit_gemm", "13x70:70x19", {"bits": "4", "zero_points": True}),
]
# Arm's own maxima and conversions treat NaN and infinity otherwise than x86's do.
NOT_FINITE = [
    ("max_pool", "ic9ih7kh3sh2ph1", {}),
    ("reduce", "9x11", {"kind": "max"}),
    ("elementwise", "99", {"post": ["relu", "maximum", "clip(-9,9)"]}),
    ("elementwise", "99", {"post": ["sigmoid", "quantize(0.01,3)"]}),
]


def kernel_of(name, recipe):
    weights = PRIMITIVES[recipe.primitive].weights
    jobs = {isa: recipe.job(weights, TARGETS[isa]) for isa in CPUS.values()}
    kernel = Kernel(name, recipe, weights, jobs)
    manifest.of_kernels([kernel])
    return kernel


def random_kernel(name, seed):
    rng = random.Random(f"{name} {seed}")
    for _ in range(20):
        with contextlib.suppress(ValueError):  # A bundle takes only some run-time sizes.
            return kernel_of(f"{name}_{seed}", draw_recipe(rng, name, MOST_FLOPS))
    pytest.fail(f"no problem of {name} makes a bundle")


def described(prefix, cases):
    for number, (name, text, options) in enumerate(cases):
        yield kernel_of(f"{prefix}{number}", Recipe.described(name, {"problem": text, **options}))


@np.errstate(all="ignore")
def case_of(kernel):
    primitive, problem = PRIMITIVES[kernel.recipe.primitive], kernel.recipe.problem
    rng = np.random.default_rng(0)
    arrays = primitive.sample(problem, rng)
    for array in arrays.values() if kernel.name.startswith("not_finite") else ():
        places = rng.choice(array.size, array.size // 12, replace=False)
        array.flat[places] = np.resize([np.nan, np.inf, -np.inf], len(places))
    return kernel, arrays, primitive.reference(problem, arrays)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    kernels = [random_kernel(name, seed) for seed in SEEDS for name in PRIMITIVES]
    kernels += [*described("product", PRODUCTS), *described("not_finite", NOT_FINITE)]
    list(building.of_kernels(Spec("every", tuple(CPUS.values()), tuple(kernels))).write(folder))
    return folder, list(map(case_of, kernels))


def wrong_results(folder, cases):
    """Run each kernel on arrays that start, and then end, at an unreadable page."""
    from fences import Fenced

    import hlprims as hp
    from hlprims.bundles.loading import BundledPlan
    from hlprims.engine import memory
    from hlprims.measure.trial import Trial, WrongResultError

    bundle, targets, wrong = hp.load(folder), set(), []
    for kernel, arrays, expected in cases:
        print(kernel.name, kernel.recipe.problem)
        loaded = bundle[kernel.name]
        target = BundledPlan(loaded, loaded._stored.problem, {}, None)._target
        targets.add(target)
        for at_end in (False, True):
            trial = Trial(kernel.recipe, kernel.jobs[target])
            trial.take(arrays)
            trial.expected = expected
            trial.plan = BundledPlan(loaded, loaded._stored.problem, trial._weights, None)
            trial.inputs = [Fenced(tensor, 0, at_end).array for tensor in trial.plan._inputs]
            trial.outputs = [Fenced(tensor, 0, at_end).array for tensor in trial.problem.outputs]
            for array, tensor in zip(trial.inputs, trial.plan._inputs, strict=True):
                memory.assign(array, arrays[tensor.name])
            try:
                trial.check()
            except WrongResultError as error:
                wrong.append(f"{kernel.name}: {error}")
    return targets, wrong


@every_cpu
def test_every_primitive_is_right_and_stays_in_bounds(board, built, cpu):
    folder, cases = built
    assert board.call(cpu, wrong_results, folder, cases) == ({CPUS[cpu]}, [])
