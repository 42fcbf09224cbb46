"""A bundle's C functions: their comments and declarations for the header, and their bodies."""

import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from hlprims.bundles.spec import Kernel, Spec
from hlprims.problems import dims
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.sizes import symbolic
from hlprims.problems.tensor import Tensor

C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
C_TYPES |= dict.fromkeys(("bfloat16", "float16"), "uint16_t")
_CODES = ("OK", "BAD_ARGUMENT", "UNSUPPORTED_CPU", "OUT_OF_MEMORY", "KERNEL_FAILED")


@dataclass(frozen=True)
class Function:
    returns: str
    name: str
    parameters: Sequence[str]
    result: str
    """The C expression that it returns."""
    comment: str = ""

    @property
    def signature(self) -> str:
        parameters = ", ".join(self.parameters) or "void"
        return f"{self.returns} {self.name}({parameters})".replace("* ", "*")

    def declaration(self) -> str:
        indent = " " * (self.signature.index("(") + 1)
        words = ", ".join(part.replace(" ", "\0") for part in self.signature.split(", "))
        text = textwrap.fill(f"{words};", 100, subsequent_indent=indent, break_long_words=False)
        lines = self.comment.replace("*/", "* /").splitlines()
        comment = "\n".join(f" * {line}".rstrip() for line in lines)
        return f"\n/{comment[1:]} */\n" * bool(lines) + text.replace("\0", " ")

    def definition(self) -> str:
        return f"{self.signature} {{ return {self.result}; }}\n"


def common_functions(name: str) -> list[Function]:
    """Return those that `templates/header.h` declares."""
    return [
        Function("const char *", f"{name}_error", [], "hlp_last_error()"),
        Function("const char *", f"{name}_target", [], "hlp_target_name()"),
        Function("int", f"{name}_get_num_threads", [], "hlp_pool_size()"),
        Function("int", f"{name}_set_num_threads", ["int count"], "hlp_resize_pool(count)"),
    ]


def kernel_functions(spec: Spec, reserved: Collection[str]) -> list[Function]:
    taken = {*reserved, *(f"{spec.name.upper()}_{code}" for code in _CODES)}
    functions = []
    for index, kernel in enumerate(spec.kernels):
        for function in _Writer(f"{spec.name}_{kernel.name}", index, kernel).functions():
            if function.name in taken:
                raise ValueError(
                    f"kernel {kernel.name!r}: the bundle already has a {function.name}; "
                    "choose another name"
                )
            taken.add(function.name)
            functions.append(function)
    return functions


class _Writer:
    """Writes one kernel's functions."""

    def __init__(self, prefix: str, index: int, kernel: Kernel) -> None:
        self.prefix, self.kernel, self.table = prefix, kernel, f"&hlp_kernels[{index}]"
        self.problem = problem = kernel.recipe.problem
        posed = symbolic(problem)
        self.sizes = {size.label: size for size in posed.ranges}
        self.free = [label for label, size in self.sizes.items() if not size.follows]
        sources = {
            dims.atom_of(size): posed.free.get(self._source(label), 1)
            for label, size in posed.batches.items()
        }
        self.shapes = {
            name: tuple(dims.substituted(size, sources) for size in shape)
            for name, shape in posed.shapes.items()
        }
        self.inputs = [tensor for tensor in problem.inputs if tensor.name != PREVIOUS_OUT]

    def functions(self) -> Iterator[Function]:
        yield self._run("", (), self._description())
        yield from (self._shape(tensor) for tensor in self.problem.outputs if tensor.shape)
        packs = {name for job in self.kernel.jobs.values() for name in job.packings}
        packed = [t for t in self.inputs if t.name in packs and t.name in self.kernel.weights]
        for tensor in packed:
            yield from self._packing(tensor)
        if names := [tensor.name for tensor in packed]:
            comment = f"{self.prefix}, without the cost of packing {' and '.join(names)} each time."
            yield self._run("_packed", names, comment)

    def _run(self, suffix: str, packed: Collection[str], comment: str) -> Function:
        inputs, outputs = self.problem.inputs, self.problem.outputs
        parameters = [f"int {label}" for label in self.free]
        for tensor in self.inputs:
            kind = "void *packed_" if tensor.name in packed else f"{_c_type(tensor)} *"
            parameters.append(f"const {kind}{tensor.name}")
        parameters += [f"{_c_type(tensor)} *{tensor.name}" for tensor in outputs]
        names = {PREVIOUS_OUT: outputs[0].name} | {name: f"packed_{name}" for name in packed}
        arrays = ", ".join(f"(void *){names.get(t.name, t.name)}" for t in inputs + outputs)
        mask = sum(1 << i for i, tensor in enumerate(inputs) if tensor.name in packed)
        result = f"hlp_run({self._head(self.free)}, {mask}u, (void *[]){{{arrays}}})"
        return Function("int", self.prefix + suffix, parameters, result, comment)

    def _shape(self, tensor: Tensor) -> Function:
        index = self.problem.outputs.index(tensor)
        return Function(
            "int",
            f"{self.prefix}_{tensor.name}_shape",
            [*(f"int {label}" for label in self.free), f"int shape[{len(tensor.shape)}]"],
            f"hlp_shape({self._head(self.free)}, {index}, shape)",
            f"Write the logical shape of {tensor.name}: "
            f"({', '.join(map(_in_c, self.shapes[tensor.name]))}).",
        )

    def _packing(self, tensor: Tensor) -> Iterator[Function]:
        name = tensor.name
        used = {atom.text for size in self.shapes[name] for atom in dims.symbols(size)}
        labels = [label for label in self.free if label in used]
        parameters = [f"int {label}" for label in labels]
        head = f"{self._head(labels)}, {self.problem.inputs.index(tensor)}"
        yield Function(
            "size_t",
            f"{self.prefix}_packed_{name}_bytes",
            parameters,
            f"hlp_packed_bytes({head})",
            f"Pack {name} into a buffer of this many bytes (0 after an error), from malloc or "
            "anywhere else.\nIt suits only this CPU and address, so do not save or move it.",
        )
        arrays = [f"const {_c_type(tensor)} *{name}", f"void *packed_{name}"]
        result = f"hlp_pack({head}, {name}, packed_{name})"
        yield Function("int", f"{self.prefix}_pack_{name}", parameters + arrays, result)

    def _head(self, known: Collection[str]) -> str:
        """Return the kernel and its sizes. A size that is not known makes no difference."""
        values = [
            source if (source := self._source(label)) in known else str(max(size.least, 1))
            for label, size in self.sizes.items()
        ]
        return f"{self.table}, (const int[]){{{', '.join([*values, '0'])}}}"

    def _source(self, label: str) -> str:
        """In C, an operand has the whole batch, unless it was broadcast in the example."""
        size = self.sizes[label]
        if not size.follows:
            return label
        return size.follows if size.example == self.sizes[size.follows].example else "1"

    def _description(self) -> str:
        kernel = self.kernel
        lines = [f"{kernel.name}: {kernel.recipe.primitive} {self.problem}", ""]
        rows = [(label, "int", f"at least {self.sizes[label].least}") for label in self.free]
        for tensor in (*self.inputs, *self.problem.outputs):
            extents = replace(tensor, shape=self.shapes[tensor.name]).extents
            storage = "".join(f"[{_in_c(extent)}]" for extent in extents)
            rows.append((tensor.name, tensor.dtype, (storage or "[1]") + self._remark(tensor)))
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(lines + [f"  {a:{width}}  {b:8}  {c}" for a, b, c in rows])

    def _remark(self, tensor: Tensor) -> str:
        first, gaps = self.problem.outputs[0], [str(digit.gap) for digit in tensor.digits]
        apart = f", with gaps of ({', '.join(gaps)}) between items" * bool(set(gaps) - {"0"})
        if any(digit.pitch for digit in tensor.digits):
            apart += f", with strides of at least {tuple(digit.pitch for digit in tensor.digits)}"
        apart += _meaning(tensor)
        if tensor in self.problem.outputs:
            read = tensor is first and len(self.inputs) < len(self.problem.inputs)
            return apart + (", read and then written" if read else ", written")
        spare = ", with zeros in spare lanes" * (len(tensor.digits) > len(tensor.shape))
        return apart + spare + f", which may be {first.name}" * tensor.in_place


def _in_c(size: int) -> str:
    return str(size).replace("//", "/")


def _meaning(tensor: Tensor) -> str:
    given, name = tensor.quantization, tensor.name
    if not (given and (given.owner or given.fixed)):
        return ""
    if given.owner not in ("", name):
        return f", with the scale and zero point of {given.owner}"
    scale, zero = (f"{given.fixed[0]:.9g}", str(given.fixed[1])) if given.fixed else given.names
    along = f" along axis {given.axis}" * (given.axis is not None)
    return (
        f", standing for {scale} * {f'({name} - {zero})' if given.has_zero_point else name}{along}"
    )


def _c_type(tensor: Tensor) -> str:
    return C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t")
