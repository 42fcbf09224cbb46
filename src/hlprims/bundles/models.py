"""Writes the C tables that describe a model to `templates/model.c`."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hlprims.bundles import folder, manifest, model_interface, spec, tables, toolchain, weights
from hlprims.bundles.contents import Contents
from hlprims.bundles.coverage import Axis, Coverage, Refusal, is_unbounded
from hlprims.bundles.tables import braces, listed
from hlprims.engine.assembler import Code, value_of
from hlprims.engine.memory import CACHE_LINE
from hlprims.engine.program import Block, Call, Program
from hlprims.generators.job import Job
from hlprims.graph.ir import UnsupportedError
from hlprims.graph.model import Buildable
from hlprims.graph.named import Named, text_of
from hlprims.problems import dims
from hlprims.problems.tensor import Tensor, round_up

BLOCKED_SCRATCH = 16 << 20
"""Kernels size their scratch by the caches, beside at most a padded or widened copy of an array."""
_NO_CONSTANTS = dict[Block, tuple[int, int]]().__getitem__
LARGEST_ARRAY = 1 << 31
"""The bytes that a kernel can address."""


def of_model(model: Buildable, name: str, targets: Sequence[str]) -> Contents:
    spec.check_name(name)
    planner = model._bundle_planner()
    coverage, built = Coverage(planner, targets), dict[str, Sequence[Program]]()
    for target, programs in coverage.programs.items():
        # A target with no kernel of its own is left out, since another's serve its CPUs.
        if not any(_served(programs) == _served(other) for other in built.values()):
            built[target] = programs
    results = list(zip(*([o.tensor for o in p.outputs] for p in built[targets[0]]), strict=True))
    inputs, outputs = planner.inputs, list(map(_output, planner.source.outputs, results))
    lent = {i: [-1 if n is None else n for n in outputs[i].shape or ()] for i in coverage.lent}
    writer = _Writer(tables.named(job for each in built.values() for job in _jobs(each)), lent)
    variants = [
        writer.variant(built[t]) if t in built else "{0}" for t in tables.all_targets([*built])
    ]
    refusals = list(map(writer.refusal, coverage.refusals))
    largest = [[n[-1] if isinstance(n, range) else n for n in each.shape or ()] for each in inputs]
    for i, each in enumerate(results):
        largest.append(lent.get(i, [max(dims.bounds(n)[1] for n in axis) for axis in _axes(each)]))
    ports, stored = [*inputs, *outputs], writer.stored
    network = braces(
        len(inputs),
        len(outputs),
        len(stored.blocks),
        len(coverage.axes),
        sum(map(len, largest)),
        writer.most_sizes,
        writer.most_rooms,
        listed("hlp_port", map(_port, ports, largest)),
        listed("size_t", (str(np.dtype(port.dtype).itemsize) for port in ports)),
        listed("char", (str(int(i in lent)) for i in range(-len(inputs), len(outputs)))),
        listed("hlp_axis", map(_axis, coverage.axes)),
        listed("hlp_refusal", [*refusals, "{0}"]),
        listed("size_t", (str(len(block)) for block in stored.blocks)),
        _head(*stored.head()),
        listed("hlp_variant", variants),
    )
    types = f"typedef hlp_model {name}_model;\ntypedef hlp_port {name}_tensor;\n"
    builtins = sorted(writer.builtins)
    declarations = "".join(f"int hlp_{each}_argv(void **);\n" for each in builtins)
    return Contents(
        name,
        list(built),
        writer.symbols,
        "model.h",
        f"{types}{declarations}const hlp_network hlp_the_network = {network};\n",
        [*toolchain.MODEL_PARTS, *(toolchain.BUILTINS / f"{each}.c" for each in builtins)],
        model_interface.functions(name, inputs, outputs, lent),
        (*manifest.MODEL_LOADER_FUNCTIONS, *manifest.RANGE_LOADER_FUNCTIONS, manifest.POLLING_RUN),
        "network.h",
        manifest.of_model(folder.paths(name).weights, inputs, outputs),
        stored.content(),
    )


def _served(programs: Sequence[Program]) -> list[str]:
    return [job.target.name for job in _jobs(programs)]


def _jobs(programs: Sequence[Program]) -> Iterator[Job]:
    for program in programs:
        calls = [*program.calls(), *(b.packing for b in program.constants() if b.packing)]
        yield from (call.kernel for call in calls if isinstance(call.kernel, Job))


def _axes(tensors: Sequence[Tensor]) -> Iterator[tuple[int, ...]]:
    return zip(*(tensor.shape for tensor in tensors), strict=True)


def _output(named: Named, tensors: Sequence[Tensor]) -> Named:
    """`tensors` has it as each program gives it."""
    if len({len(tensor.shape) for tensor in tensors}) > 1:
        raise UnsupportedError(f"the rank of {named.name!r} changes with the sizes of the inputs")
    shape = (n[0] if dims.are_fixed(n) and len({*n}) == 1 else None for n in _axes(tensors))
    return Named(named.name, tuple(shape), tensors[0].dtype)


class _Writer:
    def __init__(self, symbols: tables.Symbols, lent: Mapping[int, Sequence[int]]) -> None:
        """`lent` has the shapes of those outputs, with -1 for each size that varies."""
        self.symbols, self.stored, self._lent = symbols, weights.Weights(), lent
        self.most_sizes = self.most_rooms = 0
        self.builtins: set[str] = set()

    def variant(self, programs: Sequence[Program]) -> str:
        """A target's programs share their packed constants, and their arena."""
        starts, offsets = dict[Hashable, int](), dict[Block, int]()
        constants, packed_bytes = [], 0
        for block in (block for program in programs for block in program.constants()):
            call = block.packing
            place = self.stored.add(call.operands[0].block if call else block)
            if (key := (place, call and (call.kernel, call.operands[0].tensor))) not in starts:
                constants.append((place, packed_bytes, self._packing(call) if call else "{0}"))
                starts[key] = packed_bytes
                packed_bytes += round_up(block.nbytes, CACHE_LINE)
            offsets[block] = starts[key]
        slot = len(programs[0].arrays) + 1
        codes = [Code(program, lambda block: (slot, offsets[block])) for program in programs]
        operands = (o for program in programs for call in program.calls() for o in call.operands)
        bounded = (o for o in operands if not (o.block in offsets or is_unbounded(o.block)))
        sizes = (min(dims.bounds(n)[1] for n in (o.tensor.nbytes, o.block.nbytes)) for o in bounded)
        return "\n" + braces(
            listed("hlp_case", [*map(self._case, programs, codes), "{0}"]),
            len(constants),
            listed("hlp_constant", (braces(*constant) for constant in sorted(constants))),
            max(value_of(code.arena_bytes, ()) for code in codes),
            packed_bytes,
            round_up(BLOCKED_SCRATCH + 4 * min(max(sizes, default=0), LARGEST_ARRAY), 4096),
        )

    def refusal(self, refusal: Refusal) -> str:
        where = self._case(refusal.program, Code(refusal.program, _NO_CONSTANTS))
        return braces(
            _literal(refusal.layer), listed("int", map(str, [*refusal.blamed, -1])), where
        )

    def _case(self, program: Program, code: Code) -> str:
        self.most_sizes = max(self.most_sizes, len(code.stages))
        self.most_rooms = max(self.most_rooms, code.rooms)
        sizes = [size for tensor in program.inputs for size in tensor.shape]
        limits = sizes[:]
        for i, shape in enumerate(output.tensor.shape for output in program.outputs):
            sizes += shape
            limits += self._lent.get(i, [dims.bounds(n)[1] if dims.stage(n) else n for n in shape])
        terms = (_words([*map(code.term, each), 0]) for each in (sizes, limits))
        places = _words([*(word for output in code.outputs for word in output[:2]), 0])
        return braces(*terms, places, self._program(code))

    def _packing(self, call: Call) -> str:
        ends = [o._replace(block=Block(o.block.nbytes, i)) for i, o in enumerate(call.operands)]
        return self._program(Code(Program([], [], [replace(call, operands=ends)]), _NO_CONSTANTS))

    def _program(self, code: Code) -> str:
        self.builtins.update(kernel for kernel in code.kernels if isinstance(kernel, str))
        names = (
            self.symbols[k.nominal()] if isinstance(k, Job) else f"hlp_{k}" for k in code.kernels
        )
        kernels = listed("hlp_pipeline", (f"{name}_argv" for name in names))
        return "\n" + braces(_words(code.words), kernels, code.given_sizes, len(code.stages))


def _words(words: Sequence[int]) -> str:
    return listed("int64_t", (str(int(word)) for word in words))


def _axis(axis: Axis) -> str:
    texts = map(_literal, (axis.title, text_of(axis.sizes)))
    return braces(*texts, axis.sizes[0], axis.sizes[-1], axis.sizes.step, axis.first)


def _head(version: int, size: int, first: int, second: int) -> str:
    return braces(
        _literal(weights.MAGIC.decode()), version, size, braces(f"{first}u", f"{second}u")
    )


def _port(port: Named, shape: Sequence[int]) -> str:
    size = 0 if -1 in shape else math.prod(shape) * np.dtype(port.dtype).itemsize
    return braces(_literal(port.name), _literal(port.dtype), len(shape), _words(shape), size)


def _literal(text: str) -> str:
    """Return a C string. Whatever is not a letter or a digit is escaped, so it stays text."""
    return (
        '"' + "".join(chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in text.encode()) + '"'
    )
