"""Writes the C tables that describe a model to `templates/model.c`, and its functions."""

import json
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hlprims.bundles import folder, manifest, spec, tables, toolchain, weights
from hlprims.bundles.contents import Contents
from hlprims.bundles.interface import C_TYPES, Function
from hlprims.bundles.tables import braces, listed
from hlprims.engine.assembler import Code
from hlprims.engine.memory import CACHE_LINE
from hlprims.engine.program import Block, Call, Program, operands_of
from hlprims.generators.job import Job
from hlprims.graph.ir import UnsupportedError
from hlprims.graph.model import Buildable
from hlprims.graph.named import Named
from hlprims.problems import dims
from hlprims.problems.tensor import round_up
from hlprims.schedules.targets import TARGETS

BLOCKED_SCRATCH = 16 << 20
"""Kernels size their scratch by the caches, beside at most a padded or widened copy of an array."""


def of_model(model: Buildable, name: str, targets: Sequence[str]) -> Contents:
    spec.check_name(name)
    planner = model._bundle_planner()
    inputs, sketch = list(planner.inputs), planner.sketch(planner.guess()[0])
    pairs = zip(planner.source.outputs, sketch.graph.outputs, strict=True)
    outputs = [Named(each.name, value.shape, value.dtype) for each, value in pairs]
    if free := [each.name for each in outputs if not each.is_fixed()]:
        raise UnsupportedError(f"the size of {free[0]!r} depends on data")
    programs: dict[str, Program] = {}
    for target in targets:
        program = planner.program(sketch, TARGETS[target])
        # A target with no kernel of its own is left out, since another's serve its CPUs.
        if not any(_served(program) == _served(other) for other in programs.values()):
            programs[target] = program
    jobs = (job for program in programs.values() for job in _jobs(program))
    symbols, stored = tables.named(jobs), weights.Weights()
    described = [
        _program(programs[t], symbols, stored) if t in programs else "{0}"
        for t in tables.all_targets(list(programs))
    ]
    ports = inputs + outputs
    network = braces(
        len(inputs),
        len(outputs),
        len(stored.blocks),
        listed("hlp_port", map(_port, ports)),
        listed("size_t", (str(np.dtype(port.dtype).itemsize) for port in ports)),
        listed("size_t", (str(len(block)) for block in stored.blocks)),
        _head(*stored.head()),
        listed("hlp_variant", described),
    )
    types = f"typedef hlp_model {name}_model;\ntypedef hlp_port {name}_tensor;\n"
    return Contents(
        name,
        list(programs),
        symbols,
        "model.h",
        f"{types}const hlp_network hlp_the_network = {network};\n",
        toolchain.MODEL_PARTS,
        _functions(name, inputs, outputs),
        manifest.MODEL_LOADER_FUNCTIONS,
        "network.h",
        manifest.of_model(folder.paths(name).weights, inputs, outputs),
        stored.content(),
    )


def _served(program: Program) -> list[str]:
    return [job.target.name for job in _jobs(program)]


def _jobs(program: Program) -> Iterator[Job]:
    calls = [*program.calls(), *(block.packing for block in program.constants() if block.packing)]
    return (call.kernel for call in calls if isinstance(call.kernel, Job))


def _program(program: Program, symbols: tables.Symbols, stored: weights.Weights) -> str:
    offsets: dict[Block, int] = {}
    constants, packed_bytes = [], 0
    for block in program.constants():
        source = block.packing.operands[0].block if block.packing else block
        packing = _packing(block.packing, symbols) if block.packing else "{0}"
        constants.append((stored.add(source), packed_bytes, packing))
        offsets[block] = packed_bytes
        packed_bytes += round_up(block.nbytes, CACHE_LINE)
    code = Code(program, lambda block: (len(program.arrays) + 1, offsets[block]))
    operands = (o for call in program.calls() for o in operands_of(call) if o.block not in offsets)
    largest = max((dims.generic(o.tensor.nbytes) for o in operands), default=0)
    return "\n" + braces(
        _code(code, symbols),
        len(constants),
        listed("hlp_constant", (braces(*constant) for constant in sorted(constants))),
        packed_bytes,
        round_up(BLOCKED_SCRATCH + 4 * largest, 4096),
    )


def _packing(call: Call, symbols: tables.Symbols) -> str:
    ends = [o._replace(block=Block(o.block.nbytes, slot)) for slot, o in enumerate(call.operands)]
    return _code(Code(Program([], [], [replace(call, operands=ends)]), {}.__getitem__), symbols)


def _code(code: Code, symbols: tables.Symbols) -> str:
    def named(kernel: Hashable) -> str:
        return f"{symbols[kernel.nominal()] if isinstance(kernel, Job) else kernel}_argv"

    words = listed("int64_t", (str(int(word)) for word in code.words))
    kernels = listed("hlp_pipeline", map(named, code.kernels))
    return "\n" + braces(words, kernels, code.given_sizes, len(code.stages))


def _head(version: int, size: int, first: int, second: int) -> str:
    return braces(
        _literal(weights.MAGIC.decode()), version, size, braces(f"{first}u", f"{second}u")
    )


def _port(port: Named) -> str:
    assert port.shape is not None
    size = math.prod(port.shape) * np.dtype(port.dtype).itemsize
    return braces(
        _literal(port.name),
        _literal(port.dtype),
        len(port.shape),
        listed("int64_t", map(str, port.shape)),
        size,
    )


def _literal(text: str) -> str:
    """Return a C string. Whatever is not a letter or a digit is escaped, so it stays text."""
    return (
        '"' + "".join(chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in text.encode()) + '"'
    )


def _functions(name: str, inputs: Sequence[Named], outputs: Sequence[Named]) -> list[Function]:
    model, ports = f"{name}_model", dict[str, Named]()
    for side, named in (("input", inputs), ("output", outputs)):
        ports |= {f"{side}{number}": port for number, port in enumerate(named)}
    arrays = [
        f"{'const ' * key.startswith('input')}{C_TYPES.get(p.dtype, f'{p.dtype}_t')} *{key}"
        for key, p in ports.items()
    ]
    # With these two escaped, a name can neither open a comment nor end it, nor be a trigraph.
    escapes = str.maketrans({"*": "\\u002a", "?": "\\u003f"})
    listing = "".join(
        f"\n  {key}: {json.dumps(p.name).translate(escapes)}, {p.dtype} {p.shape}"
        for key, p in ports.items()
    )
    return [
        Function(
            "int",
            f"{name}_create",
            ["const char *weights", f"{model} **model"],
            "hlp_create(weights, model)",
            f"Read the weights, {folder.paths(name).weights} in the bundle's folder,\n"
            "check them and pack them for this CPU. After an error the model is NULL.",
        ),
        Function(
            "int",
            f"{name}_clone",
            [f"const {model} *model", f"{model} **clone"],
            "hlp_clone(model, clone)",
            "Make an instance that shares the packed weights. Either may be destroyed first.",
        ),
        Function(
            "int",
            f"{name}_run",
            [f"{model} *model", *arrays],
            f"hlp_run_model(model, (void *[]){braces(*(f'(void *){key}' for key in ports))})",
            "Compute the outputs, with no allocation. Arrays are dense and in C order, and an\n"
            f"output may not overlap another.\n{listing}",
        ),
        Function(
            "void", f"{name}_destroy", [f"{model} *model"], "hlp_destroy(model)", "It may be NULL."
        ),
        Function(
            f"const {name}_tensor *",
            f"{name}_input",
            ["int index"],
            f"hlp_port_at(index, 0, {len(inputs)})",
            "Describe an input or an output, or return NULL past the last.",
        ),
        Function(
            f"const {name}_tensor *",
            f"{name}_output",
            ["int index"],
            f"hlp_port_at(index, {len(inputs)}, {len(outputs)})",
        ),
    ]
