"""Writes the C tables that describe a bundle's kernels to `templates/dispatch.c`."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hlprims.bundles.spec import Kernel, Spec
from hlprims.problems import sizes
from hlprims.problems.problem import Problem
from hlprims.problems.sizes import Length
from hlprims.problems.tensor import Tensor
from hlprims.registry.job import Job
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
    kernels = ",\n".join(_kernel(kernel, names) for kernel in spec.kernels)
    return f"{declarations}\nconst hlp_kernel hlp_kernels[] = {{\n{kernels}\n}};\n"


def array(problem: Problem, tensor: Tensor, shape: Sequence[Length]) -> str:
    """Return the `hlp_array` for the storage of a tensor whose logical shape is `shape`."""
    labels = [size.label for size in sizes.free_sizes(problem)]
    extents = []
    for digit in reversed(tensor.digits):
        length, step = (Length(digit.size), 1) if digit.size else (shape[digit.axis], digit.step)
        stairs = [_braces(labels.index(s.label), s.offset, s.divisor) for s in length.stairs]
        listed = _list("hlp_stair", stairs)
        extents.append(_braces(length.scale, step, len(stairs), listed, digit.gap))
    dtype = tensor.numpy_dtype
    code = _HALIDE_TYPE_CODES.get(dtype.kind, 1)
    return _braces(code, 8 * dtype.itemsize, len(extents), _list("hlp_extent", extents))


def _kernel(kernel: Kernel, names: Symbols) -> str:
    problem = kernel.recipe.problem
    limits = [
        _braces(f'"{s.label}"', s.least, s.most, int(s.empties)) for s in sizes.free_sizes(problem)
    ]
    variants = (
        f"\n[{cpu.ISAS.index(target)}] = {_variant(problem, job, names)}"
        for target, job in kernel.jobs.items()
    )
    counts = len(limits), len(problem.inputs), len(problem.outputs)
    return _braces(f'"{kernel.name}"', *counts, _list("hlp_size", limits), _braces(*variants))


def _variant(problem: Problem, job: Job, names: Symbols) -> str:
    def tensors(resized: Problem) -> list[Tensor]:
        """Return each argument as it is given, and then as the pipeline takes it."""
        sized = replace(job, problem=resized.canonical())
        taken = sized.inputs + sized.problem.outputs
        given = [sized.packings[t.name].inputs[0] if t.packed else t for t in taken]
        return [*given, *taken]

    forms = zip(tensors(problem), sizes.lengths(problem, tensors), strict=True)
    arrays = [array(problem, tensor, shape) for tensor, shape in forms]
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
