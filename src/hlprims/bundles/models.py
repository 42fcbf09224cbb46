"""Writes the C tables that describe a model to `templates/model.c`, and its functions."""

import json
import math
from collections.abc import Callable, Sequence

import numpy as np

from hlprims.bundles import folder, manifest, spec, tables, toolchain, weights
from hlprims.bundles.contents import Contents
from hlprims.bundles.interface import C_TYPES, Function
from hlprims.bundles.tables import braces, listed
from hlprims.engine.binding import type_code
from hlprims.engine.memory import CACHE_LINE
from hlprims.graph.jobs import Jobs
from hlprims.graph.lower import lower
from hlprims.graph.model import Buildable
from hlprims.graph.named import Named
from hlprims.graph.program import Block, Program, Step
from hlprims.problems.tensor import round_up
from hlprims.schedules.targets import TARGETS

BLOCKED_SCRATCH = 16 << 20
"""Kernels size their scratch by the caches, beside at most a padded or widened copy of an array."""


def of_model(model: Buildable, name: str, targets: Sequence[str]) -> Contents:
    spec.check_name(name)
    graph, input_names, output_names = model._whole_graph()
    inputs, outputs = (
        [Named(label, value.shape, value.dtype) for label, value in zip(names, values, strict=True)]
        for names, values in ((input_names, graph.inputs), (output_names, graph.outputs))
    )
    programs: dict[str, Program] = {}
    for target in targets:
        program = lower(graph, Jobs("fixed", TARGETS[target]))
        # A target with no kernel of its own is left out, since another's serve its CPUs.
        if not any(_served(program) == _served(other) for other in programs.values()):
            programs[target] = program
    steps = (step for program in programs.values() for step in _every_step(program))
    symbols, stored = tables.named(step.compiled for step in steps), weights.Weights()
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
        listed("hlp_program", described),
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
    return [step.compiled.target.name for step in program.steps]


def _every_step(program: Program) -> list[Step]:
    return [*program.steps, *(block.packing for block in program.constants() if block.packing)]


def _program(program: Program, symbols: tables.Symbols, stored: weights.Weights) -> str:
    offsets: dict[Block, int] = {}
    constants, packed_bytes = [], 0
    for block in program.constants():
        source = block.packing.operands[0].block if block.packing else block
        ends = block.packing.operands if block.packing else ()
        slots = {operand.block: (slot, 0) for slot, operand in enumerate(ends)}
        packing = _step(block.packing, symbols, slots.__getitem__) if block.packing else "{0}"
        constants.append((stored.add(source), packed_bytes, packing))
        offsets[block] = packed_bytes
        packed_bytes += round_up(block.nbytes, CACHE_LINE)
    arena = len(program.inputs) + len(program.outputs)

    def located(block: Block) -> tuple[int, int]:
        if block in offsets:
            return arena + 1, offsets[block]
        return (arena, block.offset) if block.slot is None else (block.slot, 0)

    largest = max(
        (
            o.tensor.nbytes
            for step in program.steps
            for o in step.operands
            if o.block not in offsets
        ),
        default=0,
    )
    return "\n" + braces(
        len(program.steps),
        len(constants),
        listed("hlp_step", (_step(step, symbols, located) for step in program.steps)),
        listed("hlp_constant", (braces(*constant) for constant in sorted(constants))),
        program.arena_bytes,
        packed_bytes,
        round_up(BLOCKED_SCRATCH + 4 * largest, 4096),
    )


def _step(step: Step, symbols: tables.Symbols, located: Callable[[Block], tuple[int, int]]) -> str:
    operands = []
    for block, offset, tensor in step.operands:
        (slot, start), axes = located(block), list(zip(tensor.extents, tensor.strides, strict=True))
        dimensions = listed("hlp_dimension", (braces(0, *axis) for axis in reversed(axes)))
        operands.append(
            braces(
                slot,
                len(axes),
                start + offset,
                braces(*type_code(tensor.numpy_dtype), 1),
                dimensions,
            )
        )
    return "\n" + braces(
        f"{symbols[step.compiled.nominal()]}_argv", len(operands), listed("hlp_operand", operands)
    )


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
