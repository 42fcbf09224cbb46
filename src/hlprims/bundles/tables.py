"""Writes the C tables that describe a bundle's kernels to `templates/dispatch.c`."""

import hashlib
from collections.abc import Iterable, Sequence

from hlprims.bundles.ranges import ranges
from hlprims.bundles.spec import Kernel, Spec, numbered
from hlprims.generators.job import Job
from hlprims.problems import sizes
from hlprims.problems.lengths import Length, lengths_of
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.runtime import cpu

Symbols = dict[Job, str]

_HALIDE_TYPE_CODES = {"i": 0, "f": 2}  # all else is unsigned


def symbols(spec: Spec) -> Symbols:
    """Name each pipeline that must be compiled. Kernels that need the same one share it."""
    jobs = (job for kernel in spec.kernels for job in kernel.jobs.values())
    parts = dict.fromkeys(part.nominal() for job in jobs for part in job.with_packings())
    return {part: f"hlp_pipeline{number}" for number, part in enumerate(parts)}


def source(spec: Spec, names: Symbols) -> str:
    declarations = "".join(f"int {name}_argv(void **);\n" for name in names.values())
    # Those that were not built are listed too, since HLPRIMS_MAX_ISA may name one.
    isas = numbered([*spec.targets, *cpu.ISAS])
    kernels = ",\n".join(_kernel(kernel, isas, names) for kernel in spec.kernels)
    targets = (_braces(f'"{i}"', _braces(_braces(*cpu.feature_words(cpu.ISAS[i])))) for i in isas)
    return (
        f"{declarations}\nconst hlp_kernel hlp_kernels[] = {{\n{kernels}\n}};\n"
        f"const hlp_target hlp_targets[] = {_braces(*targets, '{0}')};\n"
    )


def array(problem: Problem, tensor: Tensor, shape: Sequence[Length]) -> str:
    """Return the `hlp_array` for the storage of a tensor whose logical shape is `shape`."""
    labels = sizes.free_labels(problem)
    extents = []
    for digit in reversed(tensor.digits):
        length, step = (Length(digit.size), 1) if digit.size else (shape[digit.axis], digit.step)
        stairs = [_braces(labels.index(s.label), s.offset, s.divisor) for s in length.stairs]
        listed = _list("hlp_stair", stairs)
        extents.append(_braces(length.scale, step, len(stairs), listed, digit.gap, digit.pitch))
    dtype = tensor.numpy_dtype
    code = _HALIDE_TYPE_CODES.get(dtype.kind, 1)
    return _braces(code, 8 * dtype.itemsize, len(extents), _list("hlp_extent", extents))


def _kernel(kernel: Kernel, isas: Sequence[str], names: Symbols) -> str:
    problem = kernel.recipe.problem
    limits = [_braces(f'"{s.label}"', s.least, s.most, int(s.empties)) for s in ranges(problem)]
    variants = (
        "\n" + _variant(problem, kernel.jobs[isa], names) if isa in kernel.jobs else "{0}"
        for isa in isas
    )
    counts = len(limits), len(problem.inputs), len(problem.outputs)
    return _braces(
        f'"{kernel.name}"', *counts, _list("hlp_size", limits), _list("hlp_variant", variants)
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
        arguments.append("\n" + _braces(f'"{tensor.name}"', int(tensor.in_place), given, *pack))
    fingerprint = hashlib.sha256(repr(job.nominal()).encode()).hexdigest()[:16]
    pipeline = f"{names[job.nominal()]}_argv"
    return _braces(pipeline, _list("hlp_argument", arguments), f"0x{fingerprint}u")


def _braces(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _list(kind: str, items: Iterable[str]) -> str:
    text = ", ".join(items)
    return f"(const {kind}[]){{{text}}}" if text else "NULL"
