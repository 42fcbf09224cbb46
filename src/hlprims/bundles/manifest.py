"""The manifest: all that Python must know to call a bundle, without the code that built it.

Format 1 lists kernels, format 2 describes a model, and format 3 a model with sizes that vary: an
input's is the arguments of a `range`, and an output's null. All are frozen, but for new keys that a
reader may ignore. In format 1 a shape's entry is a number, or `[label, offset, divisor]` for
`(size + offset) // divisor`. A fourth number is a factor of the size.
"""

import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from hlprims.bundles.spec import Kernel
from hlprims.graph.named import Named
from hlprims.problems.dims import Affine, Dim, affine
from hlprims.problems.problem import Problem
from hlprims.problems.roi import RoiPool
from hlprims.problems.sizes import Size, symbolic
from hlprims.problems.tensor import Digit, Quantization, Tensor
from hlprims.runtime import cpu

FILE = "manifest.json"
KERNELS_FORMAT, MODEL_FORMAT, RANGE_FORMAT = 1, 2, 3
NAME_KEY = "hlprims_bundle"
LOADER_FUNCTIONS = ("format1_call", "format1_packed_bytes", "format1_share_pool")
MODEL_LOADER_FUNCTIONS = ("format2_create", "format2_run", "format2_share_pool")
RANGE_LOADER_FUNCTIONS = ("format3_set_shapes", "format3_shape")
POLLING_RUN = "format3_run"
"""A loader prefers it to `format2_run`, where a library has it."""
MAX_BYTES = 64 << 20

_SIZE_KEYS = ("label", "example", "least", "most", "empties", "follows")


@dataclass(frozen=True)
class StoredTensor:
    tensor: Tensor
    shape: tuple[int | Affine, ...]

    def at(self, values: Mapping[str, int]) -> Tensor:
        shape = tuple(
            n if isinstance(n, int) else (n.factor * values[n.label] + n.offset) // n.divisor
            for n in self.shape
        )
        return replace(self.tensor, shape=shape)


@dataclass(frozen=True)
class StoredProblem(Problem):
    """A problem of which only the arrays and the rules for their sizes are left."""

    text: str
    sizes: tuple[Size, ...]
    """The example of each is its present value."""
    stored_inputs: tuple[StoredTensor, ...]
    stored_outputs: tuple[StoredTensor, ...]

    def __post_init__(self) -> None:
        values = self.values
        for size in self.sizes:
            label, value = size.label, size.example
            if not size.least <= value <= size.most:
                raise ValueError(f"{label} must be from {size.least} to {size.most}, not {value}")
            if size.follows and value not in (1, values[size.follows]):
                raise ValueError(
                    f"{label.rpartition('_')[0]} has a batch of {value}, "
                    f"which does not broadcast to {values[size.follows]}"
                )
        self.check_sizes()

    def __str__(self) -> str:
        return self.text

    @property
    def values(self) -> dict[str, int]:
        return {size.label: size.example for size in self.sizes}

    @property
    def empty(self) -> bool:
        return any(size.empties and size.example == 0 for size in self.sizes)

    def _inputs(self) -> tuple[Tensor, ...]:
        tensors = [stored.at(self.values) for stored in self.stored_inputs]
        parts = {part.name for tensor in tensors for part in tensor.parameters}
        return tuple(tensor for tensor in tensors if tensor.name not in parts)

    def _outputs(self) -> tuple[Tensor, ...]:
        return tuple(stored.at(self.values) for stored in self.stored_outputs)

    def resized(self, sizes: Mapping[str, int]) -> Self:
        changed = (
            replace(size, example=sizes.get(size.label, size.example)) for size in self.sizes
        )
        return replace(self, sizes=tuple(changed))


@dataclass(frozen=True)
class _StoredWithBoxes(StoredProblem):
    checks_values: ClassVar[bool] = True

    def check_values(self, arrays: Mapping[str, Any]) -> None:
        RoiPool(1, (1, 1), (1, 1), 0, batch=self.values["mb"]).check_values(arrays)


_VALUE_CHECKS = {"": StoredProblem, "rois": _StoredWithBoxes}
"""By the name of the input whose values must be checked before a call."""


@dataclass(frozen=True)
class StoredKernel:
    name: str
    problem: StoredProblem
    schedules: Mapping[str, str]
    """By target, and only for people to read."""


@dataclass(frozen=True)
class Manifest:
    name: str
    targets: tuple[str, ...]
    library: str
    library_sha256: str
    kernels: tuple[StoredKernel, ...] = ()
    weights: str = ""
    """A model has this file, and the inputs and the outputs."""
    inputs: tuple[Named, ...] = ()
    outputs: tuple[Named, ...] = ()


def format1_targets(built: Sequence[str]) -> list[str]:
    """Return the targets as the C of format 1 numbers them, which its manifest does not say."""
    first = ["generic", "sse41", "avx2", "avx512"]
    is_x86 = not set(built).isdisjoint(cpu.isas_of("x86_64"))
    return list(dict.fromkeys([*first * is_x86, *built]))


def of_kernels(kernels: Sequence[Kernel]) -> dict[str, Any]:
    return {"format": KERNELS_FORMAT, "kernels": list(map(_kernel_table, kernels))}


def of_model(weights: str, inputs: Sequence[Named], outputs: Sequence[Named]) -> dict[str, Any]:
    ends = {"inputs": list(map(_named_table, inputs)), "outputs": list(map(_named_table, outputs))}
    is_fixed = all(each.is_fixed() for each in (*inputs, *outputs))
    return {"format": MODEL_FORMAT if is_fixed else RANGE_FORMAT, "weights": weights, **ends}


def write(
    name: str, targets: Sequence[str], library: str, content: bytes, own: Mapping[str, Any]
) -> bytes:
    """`own` comes from `of_kernels` or `of_model`."""
    table = {
        NAME_KEY: name,
        "format": own["format"],
        "built_by": f"hlprims {importlib.metadata.version('hlprims')}",
        "targets": targets,
        "library": library,
        "library_sha256": hashlib.sha256(content).hexdigest(),
        **own,
    }
    return json.dumps(table | {"sha256": _digest(table)}, indent=1).encode() + b"\n"


def read(folder: Path) -> Manifest:
    path = folder / FILE
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a bundle: there is no {path}")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES)
    try:
        table = json.loads(data)
        name, version = table[NAME_KEY], table["format"]
        if type(version) is not int or version < KERNELS_FORMAT:
            raise ValueError("its format is not a whole number from 1 up")
        if version <= RANGE_FORMAT:
            if table.pop("sha256") != _digest(table):
                raise ValueError("it has been changed")
            head = Manifest(
                name, tuple(table["targets"]), table["library"], table["library_sha256"]
            )
            if version < MODEL_FORMAT:
                return replace(head, kernels=tuple(map(_kernel, table["kernels"])))
            inputs, outputs = (tuple(map(_named, table[side])) for side in ("inputs", "outputs"))
            return replace(head, weights=table["weights"], inputs=inputs, outputs=outputs)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(folder, f"{FILE}: {cause}") from None
    raise ValueError(
        f"the bundle in {folder} has format {version}, which is newer than the {RANGE_FORMAT} "
        "that this hlprims reads; upgrade hlprims, or build the bundle again"
    )


def damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(f"the bundle in {folder} is damaged ({cause}); build it again")


def _digest(table: Mapping[str, Any]) -> str:
    """Hash the content and not the text, which an editor or a checkout may change."""
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()


def _kernel_table(kernel: Kernel) -> dict[str, Any]:
    problem, posed = kernel.recipe.problem, symbolic(kernel.recipe.problem)
    tensors = [_tensor_table(t, posed.shapes[t.name]) for t in problem.inputs + problem.outputs]
    checked = [tensor.name for tensor in problem.inputs if tensor.name in _VALUE_CHECKS]
    assert len(checked) == problem.checks_values, "a manifest must name the check of values"
    return {
        "name": kernel.name,
        "op": kernel.recipe.primitive,
        "problem": str(problem),
        "schedules": {t: f"{job.algorithm}, {job.schedule}" for t, job in kernel.jobs.items()},
        "sizes": [{k: getattr(size, k) for k in _SIZE_KEYS} for size in posed.ranges],
        "checked": "".join(checked),
        "inputs": tensors[: len(problem.inputs)],
        "outputs": tensors[len(problem.inputs) :],
    }


def _tensor_table(tensor: Tensor, shape: Sequence[int]) -> dict[str, Any]:
    def entry(size: int) -> object:
        if not isinstance(size, Dim):
            return size
        if not (line := affine(size)):
            raise ValueError(
                f"an axis of {tensor.name} is {size} long, but in a bundle it must be "
                "(factor * size + offset) // divisor, for one size"
            )
        return line[:3] if line.factor == 1 else line

    layout = tensor.layout
    return {
        "name": tensor.name,
        "dtype": tensor.dtype,
        "shape": list(map(entry, shape)),
        "layout": layout if isinstance(layout, str) else [_digit_list(d) for d in layout],
        "in_place": tensor.in_place,
        "casts": tensor.casts,
    } | ({"quantization": asdict(tensor.quantization)} if tensor.quantization else {})


def _digit_list(digit: Digit) -> list[int | None]:
    return [digit.axis, digit.step, digit.size, digit.gap, *[digit.pitch] * bool(digit.pitch)]


def _named_table(named: Named) -> dict[str, Any]:
    shape = [[n.start, n.stop, n.step] if isinstance(n, range) else n for n in named.shape or ()]
    return named._asdict() | {"shape": shape}


def _named(table: Mapping[str, Any]) -> Named:
    shape = (range(*size) if isinstance(size, list) else size for size in table["shape"])
    return Named(table["name"], tuple(shape), table["dtype"])


def _kernel(table: Mapping[str, Any]) -> StoredKernel:
    free = tuple(Size(**{key: size[key] for key in _SIZE_KEYS}) for size in table["sizes"])
    problem = _VALUE_CHECKS[table.get("checked", "")](
        f"{table['op']} {table['problem']}",
        free,
        tuple(map(_tensor, table["inputs"])),
        tuple(map(_tensor, table["outputs"])),
        dynamic=tuple(size.label for size in free),
    )
    return StoredKernel(table["name"], problem, table["schedules"])


def _tensor(table: Mapping[str, Any]) -> StoredTensor:
    shape = tuple(n if isinstance(n, int) else Affine(*n) for n in table["shape"])
    labels = tuple(n.label if isinstance(n, Affine) and n == Affine(n.label) else "" for n in shape)
    layout = table["layout"]
    layout = layout if isinstance(layout, str) else tuple(Digit(*digit) for digit in layout)
    flags = {"in_place": table["in_place"], "casts": table["casts"]}
    if given := table.get("quantization"):
        flags["quantization"] = Quantization(
            **given | {"fixed": given["fixed"] and tuple(given["fixed"])}
        )
    return StoredTensor(Tensor(table["name"], (), layout, table["dtype"], labels, **flags), shape)
