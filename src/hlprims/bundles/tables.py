"""Writes the programs of a bundle's kernels, as tables for `templates/dispatch.c`."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from hlprims.bundles.manifest import format1_targets
from hlprims.bundles.spec import Kernel, Spec
from hlprims.engine.assembler import NO_SLOT, Code
from hlprims.engine.program import Block, Branch, Call, Fail, Operand, Program, Step, Store
from hlprims.generators.job import Job
from hlprims.problems import dims
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.dims import Dim
from hlprims.problems.problem import Problem
from hlprims.problems.sizes import Symbolic, symbolic
from hlprims.problems.tensor import Tensor
from hlprims.runtime import cpu

Symbols = dict[Job, str]


def symbols(spec: Spec) -> Symbols:
    """Name each pipeline that must be compiled. Kernels that need the same one share it."""
    jobs = (job for kernel in spec.kernels for job in kernel.jobs.values())
    return named(part for job in jobs for part in job.with_packings())


def named(jobs: Iterable[Job]) -> Symbols:
    parts = dict.fromkeys(job.nominal() for job in jobs)
    return {part: f"hlp_pipeline{number}" for number, part in enumerate(parts)}


def all_targets(built: Sequence[str]) -> list[str]:
    """Those that were not built are listed too, since HLPRIMS_MAX_ISA may name one."""
    return format1_targets([*built, *cpu.isas_of(cpu.machine_of(built[0]))])


def preamble(built: Sequence[str], names: Symbols) -> str:
    """Return what the tables of any bundle begin with."""

    def described(isa: str) -> str:
        needs_and_wants = cpu.ISAS[isa], cpu.wanted_features(isa, built)
        words = (braces(braces(*cpu.feature_words(features))) for features in needs_and_wants)
        return braces(f'"{isa}"', int(isa in built), *words)

    targets = map(described, all_targets(built))
    declarations = "".join(f"int {name}_argv(void **);\n" for name in names.values())
    return f"{declarations}\nconst hlp_target hlp_targets[] = {braces(*targets, '{0}')};\n"


def source(spec: Spec, names: Symbols) -> str:
    isas = all_targets(spec.targets)
    kernels = ",\n".join(_kernel(kernel, isas, names) for kernel in spec.kernels)
    return f"const hlp_kernel hlp_kernels[] = {{\n{kernels}\n}};\n"


def program(code: Code, names: Symbols) -> str:
    """Return an `hlp_program`."""

    def pipeline(kernel: Hashable) -> str:
        return f"{names[kernel.nominal()] if isinstance(kernel, Job) else kernel}_argv"

    words = listed("int64_t", (str(int(word)) for word in code.words))
    pipelines = listed("hlp_pipeline", map(pipeline, code.kernels))
    return "\n" + braces(words, pipelines, code.given_sizes, len(code.stages))


def _kernel(kernel: Kernel, isas: Sequence[str], names: Symbols) -> str:
    problem = kernel.recipe.problem
    posed = symbolic(problem)
    limits = [braces(f'"{s.label}"', s.least, s.most, int(s.empties)) for s in posed.ranges]
    shapes = (_stores(posed.shapes[tensor.name], "int32") for tensor in problem.outputs)
    variants = (
        "\n" + _variant(problem, kernel.jobs[isa], names) if isa in kernel.jobs else "{0}"
        for isa in isas
    )
    return braces(
        f'"{kernel.name}"',
        *map(len, (limits, problem.inputs, problem.outputs)),
        listed("hlp_size", limits),
        listed("hlp_program", (_assembled(each, posed, names) for each in shapes)),
        listed("hlp_variant", variants),
    )


def _variant(problem: Problem, job: Job, names: Symbols) -> str:
    posed = Symbolic(problem)
    with posed.guards.recording():
        general = job.resized(posed.problem)
        taken = [tensor.resized(posed.batches) for tensor in general.inputs + general.outputs]
        given = [
            general.packings[t.name].inputs[0].resized(posed.batches) if t.packed else t
            for t in taken
        ]
    arguments, checks = [], list[Step]()
    for own, *ends in zip(problem.inputs + problem.outputs, given, taken, strict=True):
        packing = job.packings.get(own.name)
        pack = _assembled(_calls(packing, ends), posed, names) if packing else "{0}"
        mask = sum(1 << i for i, size in enumerate(posed.free.values()) if size in ends[0].shape)
        flags = int(own.in_place), own.numpy_dtype.itemsize, f"{mask}u"
        arguments.append("\n" + braces(f'"{own.name}"', *flags, pack))
        numbers = {n: None for tensor in ends for n in tensor.extents + tensor.strides}
        refusal = [Fail(f"{own.name} is too large at these sizes")]
        checks += (Branch(n - MAX_EXTENT, refusal, []) for n in numbers if isinstance(n, Dim))
    spans = _stores([_span(t) for ends in zip(given, taken, strict=True) for t in ends], "int64")
    programs = (
        replace(spans, steps=[*checks, *spans.steps]),
        replace(_calls(job, taken), guards=posed.conditions),
    )
    fingerprint = hashlib.sha256(repr(job.nominal()).encode()).hexdigest()[:16]
    return braces(
        *(_assembled(each, posed, names) for each in programs),
        listed("hlp_argument", arguments),
        f"0x{fingerprint}u",
    )


def _span(tensor: Tensor) -> int:
    """That of `Tensor` is not 0 where an axis is empty only at run time."""
    return tensor.span * dims.minimum(math.prod(tensor.extents), 1)


def _calls(job: Job, tensors: Sequence[Tensor]) -> Program:
    operands = [Operand(Block(t.span, slot), 0, t) for slot, t in enumerate(tensors)]
    return Program([], [], [Call(job, operands)])


def _stores(sizes: Sequence[int], dtype: str) -> Program:
    target = Tensor("sizes", (len(sizes),), dtype=dtype)
    return Program([], [], [Store(Operand(Block(target.span, 0), 0, target), sizes)])


def _assembled(steps: Program, posed: Symbolic, names: Symbols) -> str:
    code = Code(replace(steps, symbols=[*posed.free.values()]), lambda _constant: (NO_SLOT, 0))
    return program(code, names)


def braces(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def listed(kind: str, items: Iterable[str]) -> str:
    text = ", ".join(items)
    return f"(const {kind}[]){{{text}}}" if text else "NULL"
