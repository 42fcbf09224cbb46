"""The one generator: it joins any job's layouts, algorithm and loop nest."""

import contextlib
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import halide as hl

from hlprims.algorithms.base import Inputs, Stages
from hlprims.generators import sse4a, storage
from hlprims.generators.job import FusedJob, Job
from hlprims.generators.lanes import by_lane
from hlprims.problems import dims
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.problem import Problem
from hlprims.problems.sizes import symbolic
from hlprims.problems.tensor import Tensor
from hlprims.runtime import linker, locks
from hlprims.runtime.files import in_memory
from hlprims.schedules.loops import Output, is_nested

# The runtime is ours, errors go to the caller's record, and a batch may pass 2^31 elements.
FEATURES = "no_runtime-no_bounds_query-user_context-large_buffers"
OPERATIONS = {**dims.OPERATIONS, "min": hl.min, "max": hl.max}
_THREADS = hl.Param(hl.Int(32), "threads")
THREADS = hl.Expr(_THREADS)
"""Every kernel's first argument."""
_FALSE_ASSERTION = r"Warning: .*guaranteed to fail an assertion.*\n(?:halide_error_)?(.*)\n+"


@dataclass(frozen=True)
class Pipeline:
    job: Job
    parameters: list[hl.ImageParam]
    stages: Stages
    outputs: list[Output]
    sizes: Mapping[str, hl.Expr]

    def require_formulas(self, owner: Any) -> None:
        """Make a Halide pipeline or generator check the sizes that follow from others.

        Loops still run to the buffers' extents, about which the simplifier can prove more.
        """
        for label, formula in symbolic(self.job.problem).formulas.items():
            expected = dims.evaluate(formula, lambda atom: self.sizes[atom.text], OPERATIONS)
            owner.add_requirement(self.sizes[label] == expected, label, "must be", expected)

    def module(self, name: str) -> hl.Module:
        pipeline = hl.Pipeline([output.func for output in self.outputs])
        self.require_formulas(pipeline)
        target = hl.Target(f"{self.job.target.features}-{FEATURES}")
        with _refusing_false_assertions():
            return pipeline.compile_to_module([_THREADS, *self.parameters], name, target)


@contextlib.contextmanager
def _refusing_false_assertions() -> Iterator[None]:
    """Raise if Halide, while it lowers, proves that a check must fail.

    It only prints a warning. Then it takes the check for unreachable and deletes it with its
    loops, so the kernel would succeed and write nothing.
    """
    with locks.no_fork, contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
    found = re.findall(_FALSE_ASSERTION, printed.getvalue())
    print(re.sub(_FALSE_ASSERTION, "", printed.getvalue()), end="")
    if found:
        raise hl.HalideError(
            f"the schedule always fails the check {found[0]}. "
            "A stage's bound, bound_extent and bound_storage must cover the tile that it computes."
        )


def define(job: Job) -> Pipeline:
    """Return the job's pipeline, not yet scheduled."""
    if isinstance(job, FusedJob):
        from hlprims.generators import fusion  # which defines each layer with `connect`

        return fusion.define(job)
    parameters = list(map(storage.parameter, job.inputs))
    funcs = list(map(storage.output, job.problem.outputs))
    buffers = parameters + [func.output_buffer() for func in funcs]
    return connect(
        job,
        parameters,
        funcs,
        constrain(list(map(job.stored, job.inputs + job.outputs)), buffers, job.problem),
    )


def constrain(
    tensors: Sequence[Tensor], buffers: Sequence[hl.OutputImageParam], problem: Problem
) -> Inputs:
    """Tie each buffer to its tensor's shape. Return the run-time sizes, with no views yet."""
    sizes: dict[str, hl.Expr] = {}
    for tensor, buffer in zip(tensors, buffers, strict=True):
        sizes = storage.dynamic_sizes(tensor, buffer, problem.dynamic) | sizes
    for tensor, buffer in zip(tensors, buffers, strict=True):
        storage.constrain(buffer, tensor, sizes)
    last = next(buffer for buffer in reversed(buffers) if buffer.dimensions())
    return Inputs({}, sizes, {}, origin=last.dim(0).min(), threads=THREADS)


def connect(
    job: Job,
    sources: list[hl.ImageParam],
    funcs: list[hl.Func],
    sized: Inputs,
    may_prefetch: bool = True,
) -> Pipeline:
    """Define `funcs` as the job's outputs. A source may be another job's output.

    Only code that goes through `emit` may prefetch: with Halide's own instruction, that does harm.
    """
    sizes, lanes = sized.dynamic_sizes, job.target.lanes
    views = {
        tensor.name: storage.view(tensor, source, _overread_axes(tensor, job), sizes, lanes)
        for tensor, source in zip(job.inputs, sources, strict=True)
    }
    definition = job.knobs.definition(job.problem)
    inputs = replace(sized, views=views, buffers=dict(zip(views, sources, strict=True)))
    if definition.read:
        inputs = definition.read(inputs, job.knobs, job.problem, job.target)
    ahead = None
    if definition.prefetch and may_prefetch:
        ahead = definition.prefetch(inputs, job.knobs, job.problem, job.target)
        inputs = replace(inputs, prefetch=ahead)
    elif definition.prefetch and job.custom:
        # Printed directives schedule this stage, so they get one that nothing calls.
        unread = replace(inputs, buffers={t.name: storage.parameter(t) for t in job.inputs})
        ahead = definition.prefetch(unread, job.knobs, job.problem, job.target)
    stages = definition.algorithm(job.problem, inputs)
    _check_results(stages, job.problem)
    stages = replace(stages, prefetch=ahead) if ahead else stages
    stored = map(storage.store, job.problem.outputs, stages.results, funcs)
    outputs = [replace(out, sizes=sizes, threads=sized.threads) for out in stored]
    return Pipeline(job, sources, stages, outputs, sizes)


def schedule(pipeline: Pipeline) -> Pipeline:
    if is_nested.get():
        pipeline = replace(pipeline, outputs=[replace(out, threads=1) for out in pipeline.outputs])
    job = pipeline.job
    outputs = pipeline.outputs
    if job.custom:
        job.custom(pipeline.stages, **offered(pipeline))
    else:
        nest = job.knobs.definition(job.problem).nest
        nest(pipeline.stages, outputs, job.knobs, job.problem, job.target)
    return pipeline


def offered(pipeline: Pipeline) -> dict[str, object]:
    """Return what a schedule's function may ask for by name, beside the stages."""
    job = pipeline.job
    return {
        "out": pipeline.outputs[0],
        "outputs": pipeline.outputs,
        "inputs": list(zip(job.inputs, pipeline.parameters, strict=True)),
        "knobs": job.knobs,
        "problem": job.problem,
        "target": job.target,
    }


def scheduled(job: Job) -> Pipeline:
    return schedule(define(job))


def emit(job: Job, name: str, kind: str = "object") -> bytes:
    """Compile the job as the function `name`. `kind` is "object", "assembly" or "stmt"."""
    try:
        return compiled(scheduled(job), name, kind)[1]
    except hl.HalideError as error:
        raise RuntimeError(f"Halide could not compile {job}: {str(error).strip()}") from error


def compiled(pipeline: Pipeline, name: str, kind: str) -> tuple[bytes, bytes]:
    """Return the lowered statement, and the code."""
    module = pipeline.module(name)
    statement = _output(module, "stmt")
    _check_allocations(statement, pipeline.job)
    if kind == "stmt":
        return statement, statement
    target, machine = pipeline.job.target, pipeline.job.target.architecture
    if target.avoids_sse4a or machine.multiplies_by_lane or b"prefetch(" in statement:
        text = _output(module, "assembly").decode()
        text = by_lane(text) if machine.multiplies_by_lane else sse4a.removed(text)
        # Halide's only prefetch skips L2, so a line that is fetched far ahead would be lost.
        code = text.replace(*machine.prefetches).encode()
        if kind == "object":
            code = linker.assemble(code, machine.name, machine.assembler_flags)
    else:
        code = _output(module, kind)
    if kind == "object":
        linker.check_symbols(code)
    return statement, code


def _check_results(stages: Stages, problem: Problem) -> None:
    results = getattr(stages, "results", None)
    if not isinstance(results, tuple | list):
        raise TypeError("an algorithm must return Stages with a tuple of Funcs: Stages((result,))")
    found, wanted = [r.dimensions() for r in results], [len(t.shape) for t in problem.outputs]
    if found != wanted:
        raise TypeError(f"the algorithm's results have {found} axes, but the outputs have {wanted}")


def _output(module: hl.Module, kind: str) -> bytes:
    # LLVM ends the process if a disk fills up under it, so it writes to memory.
    with open(in_memory(kind), "rb") as file:
        module.compile({getattr(hl.OutputFileType, kind): f"/proc/self/fd/{file.fileno()}"})
        return file.read()


def _check_allocations(statement: bytes, job: Job) -> None:
    """Halide works out the bytes of a constant allocation in 32 bits, and lets them wrap."""
    for bits, extents in re.findall(rb"allocate \S+\[[a-z]+(\d+)((?: \* \d+)+)\]", statement):
        if int(bits) // 8 * math.prod(map(int, extents.split(b"*")[1:])) > MAX_EXTENT:
            raise ValueError(f"{job} is too large: a stage needs over 2 GiB of scratch memory")


def _overread_axes(tensor: Tensor, job: Job) -> list[int]:
    """An output's spare lanes are computed before they are zeroed, from inputs that lack them."""
    first, *others = job.problem.outputs
    if others and others[0].shape == first.shape:
        # Values and indices share their loops, and Halide overestimates what such loops read. The
        # channels of a pixel are safe, and a clamp on them would turn each load into a gather.
        is_interleaved = tensor.layout == "channels_last" or tensor.packed
        return [axis for axis in range(1, len(tensor.shape)) if axis > 1 or not is_interleaved]
    labels = {out.label(a) for out in job.problem.outputs for a in storage.overhanging_axes(out)}
    return [axis for axis, label in enumerate(tensor.labels) if label and label in labels]
