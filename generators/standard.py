"""Every primitive in the registry as a standard Halide generator. Importing this registers them.

A generator is the pipeline that a plan would compile, with the packing of weights as its first
stage. `stage=pack_w` and `stage=packed` give the two apart, so that weights are packed once.
`threads` gives the count to cut the work for, or is `input` to make that the first argument.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import halide as hl

from hlprims.algorithms.base import ceil_div
from hlprims.algorithms.forms.dtypes import halide_type
from hlprims.engine.recipe import COMMON_OPTIONS, Recipe
from hlprims.engine.registry import PRIMITIVES, Option, Primitive
from hlprims.generators import pipeline
from hlprims.generators.job import Job
from hlprims.problems.checks import one_of
from hlprims.problems.tensor import Tensor
from hlprims.runtime.threads import MAX_THREADS
from hlprims.schedules.custom import CustomSchedule
from hlprims.schedules.knobs import CACHE_LINE
from hlprims.schedules.targets import TARGETS, Target

USUAL_THREADS = 4
"""Tasks that are cut for so many cost one thread little, and keep several times as many busy."""
_FLAGS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class _Generator:
    """The methods of every generator. Halide adds its own base class, and the parameters."""

    primitive: Primitive

    def configure(self: Any) -> None:
        keys = [*COMMON_OPTIONS, *self.primitive.options]
        target = nearest_target(self.target())
        recipe = described(self.primitive.name, {key: getattr(self, key) for key in keys}, target)
        if recipe.schedule and self.using_autoscheduler():
            raise ValueError("give a schedule or an autoscheduler, and not both")
        stage = self.stage or "whole"
        constants = self.primitive.weights if stage != "whole" else ()
        job = recipe.job(constants, target)
        packable = [name for name in job.packings if name in self.primitive.weights]
        one_of("stage", stage, ["whole", "packed", *(f"pack_{name}" for name in packable)])
        self.example = job = job.packings.get(stage.removeprefix("pack_"), job)
        self.packs = [name for name in job.packings if stage == "whole" or name not in packable]

        if not thread_count(self.threads):
            self.add_input("num_threads", hl.InputScalar(hl.Int(32)))
        for tensor in _given(job, self.packs):
            kind = halide_type(tensor), len(tensor.digits)
            self.add_input(f"{tensor.name}_buffer", hl.InputBuffer(*kind))
        for tensor in job.problem.outputs:
            kind = halide_type(tensor), len(tensor.digits)
            self.add_output(f"{tensor.name}_buffer", hl.OutputBuffer(*kind))

    def generate(self: Any) -> None:
        job = self.example.nominal()
        given, outputs = _given(job, self.packs), job.problem.outputs
        sources = {tensor.name: getattr(self, f"{tensor.name}_buffer") for tensor in given}
        funcs = [getattr(self, f"{tensor.name}_buffer") for tensor in outputs]
        buffers = [*sources.values(), *(func.output_buffer() for func in funcs)]
        sized = pipeline.constrain([*given, *outputs], buffers, job.problem)
        if not (threads := thread_count(self.threads)):
            self.num_threads.set_estimate(USUAL_THREADS)
        sized = replace(sized, threads=threads or hl.clamp(self.num_threads, 1, MAX_THREADS))
        for tensor in _given(self.example, self.packs):
            sources[tensor.name].set_estimates(_region(tensor))
            if tensor.packed:
                sources[tensor.name].set_host_alignment(CACHE_LINE)

        parts = []
        for name in self.packs:
            packed = hl.Func(f"{name}_packed")
            parts.append(pipeline.connect(job.packings[name], [sources[name]], [packed], sized))
            sources[name] = packed
        parts.append(
            pipeline.connect(job, list(sources.values()), funcs, sized, may_prefetch=False)
        )
        parts[-1].require_formulas(self)
        for tensor, func in zip(self.example.problem.outputs, funcs, strict=True):
            func.set_estimates(_region(tensor))
        if self.using_autoscheduler():
            return
        for part in parts[:-1]:
            _store_whole(part.outputs[0].func, part.outputs[0].tensor, sized.dynamic_sizes)
        for part in parts:
            pipeline.schedule(part)


def described(name: str, parameters: Mapping[str, str], target: Target) -> Recipe:
    """Read a generator's parameters, of which an empty one has its default."""
    options = {**COMMON_OPTIONS, **PRIMITIVES[one_of("the generator", name, PRIMITIVES)].options}
    given = {one_of(f"a parameter of {name}", k, options): v for k, v in parameters.items() if v}
    values = {key: _value(key, given[key], options[key]) for key in given}
    if (recipe := Recipe.described(name, values, target)).pitches:
        raise ValueError("a generator's buffers are dense, so its problem cannot have pitches")
    if isinstance(recipe.schedule, CustomSchedule):
        # Halide's driver would bury the function's mistakes, or let them pass with a warning.
        pipeline.emit(recipe.job(target=target).nominal(), name, "stmt")
    return recipe


def thread_count(text: str) -> int | None:
    """Halide's runtime does not tell a pipeline its count. None leaves that to an input."""
    if text == "input":
        return None
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"threads must be 'input' or from 1 to {MAX_THREADS}, not {text!r}")
    return int(text or USUAL_THREADS)


def _region(tensor: Tensor) -> list[tuple[int, int]]:
    return [(0, extent) for extent in reversed(tensor.extents)]


def _given(job: Job, packs: list[str]) -> list[Tensor]:
    """Return the inputs as the caller holds them."""
    return [
        replace(job.packings[t.name].inputs[0], name=t.name) if t.name in packs else t
        for t in job.inputs
    ]


def _store_whole(func: hl.Func, tensor: Tensor, sizes: Mapping[str, hl.Expr]) -> None:
    """Give a stage the bounds that it has as a buffer, so that its addresses fold the same."""
    func.compute_root()
    for var, digit in zip(func.args(), reversed(tensor.digits), strict=True):
        size = sizes.get(tensor.label(digit.axis), tensor.shape[digit.axis])
        func.bound(var, 0, digit.size or ceil_div(size, digit.step))


def nearest_target(given: hl.Target) -> Target:
    """Return the target whose schedules suit Halide's, which is the one that is compiled for."""
    features = set(str(given).split("-"))
    if any(re.match("avx512_(?!knl)|avx10", feature) for feature in features):
        features.add("avx512_skylake")
    if features & {"avx512_zen5", "avx512_sapphirerapids"}:
        features.add("avx512_zen4")
    if features & {"avx512", "avx512_knl", "avxvnni"}:
        features.add("avx2")
    if any(re.match("armv8[4-9]a", feature) for feature in features):
        features.add("arm_dot_prod")
    own = [t for t in TARGETS.values() if hl.Target(t.features).arch == given.arch]
    # Halide's features imply earlier ones without naming them, so a target goes by its newest.
    suited = [t for t in own if t.features.rpartition("-")[2] in features]
    return (suited or own[:1] or [TARGETS["generic"]])[-1]


def _value(key: str, text: str, option: Option) -> Any:
    """Read a parameter. All are strings to Halide, which would take "false" to be true."""
    if isinstance(option.default, str):
        return text
    if isinstance(option.default, bool) or (key == "dynamic" and text.lower() in _FLAGS):
        return _FLAGS[one_of(key, text.lower(), _FLAGS)]
    return re.split(r",(?![^(]*\))", text)


def _register(primitive: Primitive) -> Any:
    keys = [*COMMON_OPTIONS, *primitive.options, "stage", "threads"]
    members = {key: hl.GeneratorParam("") for key in keys} | {"primitive": primitive}
    return hl.generator(name=primitive.name)(type(primitive.name, (_Generator,), members))


GENERATORS = {name: _register(primitive) for name, primitive in PRIMITIVES.items()}
