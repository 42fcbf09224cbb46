"""Writes the C tables that describe a bundle's kernels to `templates/dispatch.c`."""

import hashlib
from collections.abc import Iterable, Sequence

from hlprims.bundles.manifest import format1_targets
from hlprims.bundles.ranges import ranges
from hlprims.bundles.spec import Kernel, Spec
from hlprims.engine.assembler import type_code
from hlprims.generators.job import Job
from hlprims.problems import sizes
from hlprims.problems.lengths import Length, lengths_of
from hlprims.problems.problem import Problem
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
    return format1_targets([*built, *cpu.ISAS])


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


def array(problem: Problem, tensor: Tensor, shape: Sequence[Length]) -> str:
    """Return the `hlp_array` for the storage of a tensor whose logical shape is `shape`."""
    labels = sizes.free_labels(problem)
    extents = []
    for digit in reversed(tensor.digits):
        length, step = (Length(digit.size), 1) if digit.size else (shape[digit.axis], digit.step)
        stairs = [braces(labels.index(s.label), s.offset, s.divisor) for s in length.stairs]
        items = listed("hlp_stair", stairs)
        extents.append(braces(length.scale, step, len(stairs), items, digit.gap, digit.pitch))
    return braces(*type_code(tensor.numpy_dtype), len(extents), listed("hlp_extent", extents))


def _kernel(kernel: Kernel, isas: Sequence[str], names: Symbols) -> str:
    problem = kernel.recipe.problem
    limits = [braces(f'"{s.label}"', s.least, s.most, int(s.empties)) for s in ranges(problem)]
    variants = (
        "\n" + _variant(problem, kernel.jobs[isa], names) if isa in kernel.jobs else "{0}"
        for isa in isas
    )
    counts = len(limits), len(problem.inputs), len(problem.outputs)
    return braces(
        f'"{kernel.name}"', *counts, listed("hlp_size", limits), listed("hlp_variant", variants)
    )


def _variant(problem: Problem, job: Job, names: Symbols) -> str:
    def described(tensor: Tensor) -> str:
        return array(problem, tensor, lengths_of(tensor, problem.canonical_lengths()))

    # Each argument is described as it is given, and then as the pipeline takes it.
    taken = job.inputs + job.outputs
    as_given = [job.packings[t.name].inputs[0] if t.packed else t for t in taken]
    arrays = list(map(described, [*as_given, *taken]))
    own = problem.inputs + problem.outputs
    arguments = []
    for tensor, given, packed in zip(own, arrays, arrays[len(own) :], strict=False):
        packing = job.packings.get(tensor.name)
        pack = (f"{names[packing.nominal()]}_argv", packed) if packing else ()
        arguments.append("\n" + braces(f'"{tensor.name}"', int(tensor.in_place), given, *pack))
    fingerprint = hashlib.sha256(repr(job.nominal()).encode()).hexdigest()[:16]
    pipeline = f"{names[job.nominal()]}_argv"
    return braces(pipeline, listed("hlp_argument", arguments), f"0x{fingerprint}u")


def braces(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def listed(kind: str, items: Iterable[str]) -> str:
    text = ", ".join(items)
    return f"(const {kind}[]){{{text}}}" if text else "NULL"
