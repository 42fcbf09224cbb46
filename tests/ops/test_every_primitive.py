"""What every entry of the registry must be: a generator, a part of a bundle, and any size."""

from dataclasses import replace

import halide as hl
import numpy as np
import pytest
from support import BEST, every_primitive, nans, text_for

import hlprims as hp
from hlprims.bundles import building
from hlprims.bundles.spec import Kernel, Spec
from hlprims.engine import arrays, memory
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.standard import GENERATORS
from hlprims.measure.trial import Trial, job_for
from hlprims.problems.sizes import symbolic


def dynamic_recipe(name):
    return Recipe.described(name, {"problem": text_for(name), "dynamic": True})


def trials(recipe):
    """Yield trials from the least size up, all on the kernel of the first."""
    free = [size for size in symbolic(recipe.problem).ranges if not size.follows]
    is_by_rows = recipe.primitive == "low_bit_gemm"  # Its other sizes are those of its weights.
    assert len(free) > 1 or is_by_rows, "it has no dynamic size but the batch"
    job = job_for(recipe)
    for turn, extras in enumerate([(0,), (1, 0, 2), (0, 2, 1, 5), (2, 52, 33, 70)]):
        problem = recipe.problem.resized(
            {s.label: max(s.least, 1) + extras[i % len(extras)] for i, s in enumerate(free)}
        )
        yield Trial(replace(recipe, problem=problem), job, seed=turn)


def check_with(trial, function, names):
    """Put `function` in the place of the trial's plan, with these arrays."""
    given = [
        memory.copied(trial.arrays[t.name], t) for t in trial.problem.inputs if t.name in names
    ]
    out = tuple(trial.outputs) if len(trial.outputs) > 1 else trial.outputs[0]
    trial.run = lambda: function(*given, out=out)
    trial.check()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    recipes = {name: dynamic_recipe(name) for name in PRIMITIVES}
    kernels = [Kernel(n, r, PRIMITIVES[n].weights, {BEST: job_for(r)}) for n, r in recipes.items()]
    folder = tmp_path_factory.mktemp("every")
    for _ in building.of_kernels(Spec("every", (BEST,), tuple(kernels))).write(folder):
        pass
    return hp.load(folder)


@every_primitive
def test_any_size(name):
    recipe = dynamic_recipe(name)
    plan = hp.Plan(recipe, {}, job_for(recipe))
    for trial in trials(recipe):
        check_with(trial, plan, trial.arrays)


@pytest.mark.slow
def test_in_a_bundle(bundle):
    for name in PRIMITIVES:
        for trial in trials(dynamic_recipe(name)):
            check_with(trial, bundle[name], trial.arrays)


def test_a_bundle_checks_values_too(bundle):
    with pytest.raises(ValueError, match=r"rois\[0\] names image 1, but the batch has 1"):
        bundle.roi_pool(np.ones((1, 20, 4, 4), np.float32), [[1, 0, 0, 2, 2]])


def test_a_bundle_sums_no_terms(bundle):
    out = bundle.gemm(np.ones((3, 0), np.float32), np.ones((0, 2), np.float32), out=nans(3, 2))
    assert out.tolist() == [[0, 0]] * 3


@pytest.mark.slow
@every_primitive
def test_as_a_generator(name):
    text = text_for(name)
    trial = Trial(Recipe.described(name, {"problem": text}))
    with hl.GeneratorContext(hl.get_jit_target_from_environment()):
        generator = GENERATORS[name]({"problem": text})
        function = generator.compile_to_callable()
    job = generator.example

    def call(*given, out):
        inputs = [job.packings[t.name].inputs[0] if t.packed else t for t in job.inputs]
        tensors = zip([*given, *trial.outputs], [*inputs, *job.problem.outputs], strict=True)
        function(*(as_buffer(array, tensor) for array, tensor in tensors))

    check_with(trial, call, trial.arrays)


def as_buffer(array, tensor):
    """View the same bytes with an axis for each digit of the tensor's storage."""
    bits = f"uint{8 * array.dtype.itemsize}" if tensor.dtype == "bfloat16" else tensor.dtype
    flat = arrays.storage_of(array).ravel("K")
    assert np.shares_memory(flat, arrays.storage_of(array))
    return flat.view(bits).reshape(tensor.extents)
