"""Writes the pages of the manual that are read off the code: `make pages`."""

import ast
import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import halide as hl

from hlprims.cli.examples import problem_of
from hlprims.engine.registry import PRIMITIVES, Primitive
from hlprims.generators import directives, pipeline
from hlprims.generators.job import Job
from hlprims.generators.loop_names import func_name, loop_name
from hlprims.generators.recording import members
from hlprims.onnx.operators import OPERATORS
from hlprims.schedules.knobs import Knobs
from hlprims.schedules.loops import axes_of
from hlprims.schedules.targets import TARGETS

NOTICE = "<!-- `make pages` writes this page from docs/generate.py. -->"
ISAS = {"avx2": "AVX2", "sse41": "SSE4.1", "avx512": "AVX-512"}
DENSE, DEPTHWISE = "mb1ic64ih28oc64kh3ph1", "g64mb1ic64ih28oc64kh3ph1"
POOL, BOXES = "mb1ic64ih56kh3sh2ph1", "mb1ic256ih38iw50oh7rois32"
SOURCE_KERNELS = {
    "Direct convolution": ("conv", DENSE, {}),
    "Backward data": ("conv_backward_data", DENSE, {}),
    "Backward weights": ("conv_backward_weights", DENSE, {}),
    "Depthwise convolution": ("conv", DEPTHWISE, {}),
    "Depthwise backward data": ("conv_backward_data", DEPTHWISE, {}),
    "Depthwise backward weights": ("conv_backward_weights", DEPTHWISE, {}),
    "Max pooling": ("max_pool", POOL, {}),
    "Max pooling backward": ("max_pool_backward", POOL, {}),
    "Average pooling": ("avg_pool", POOL, {}),
    "Average pooling backward": ("avg_pool_backward", POOL, {}),
    "ROI pooling": ("roi_pool", BOXES, {}),
    "Bilinear ROI pooling": ("roi_pool", BOXES, {"method": "bilinear"}),
    "Blocked GEMM": ("blocked_gemm", "256x256:256x256", {}),
}
OTHER_PROBLEMS = (
    DENSE,
    DEPTHWISE,
    "mb1ic64ih56oc64kh3sh2ph1",
    "mb1ic3ih56oc64kh3sh2ph1",
    "1x384:384x1536",
)
"""For the schedules that cannot do their primitive's usual example."""
FULLEST = {"resize": {"mode": "linear"}, "quantize": {"find_range": True}}
"""Options without which an algorithm has few of its stages."""
INDEXED = (
    r"(^|(?<=\. ))(I|It is i|(Both|These \w+) are i)ndexed[^.]*\. ?|,( and)? indexed `.*?`(?=\.)"
)
"""What a field's docstring says of its variables, which have a column of their own."""

OPERATOR_KINDS = {
    "Products and pooling": ("layers",),
    "Attention and recurrence": ("attention", "states", "recurrent"),
    "Norms and losses": ("norms", "losses"),
    "On each element": ("arithmetic",),
    "On bits": ("bits",),
    "Along axes": ("reductions",),
    "Rearranging and constants": ("shapes",),
    "By indices": ("indexing",),
    "Resampling and [boxes](#detection)": ("resize", "sampling", "detection"),
    "[Control](#sizes-that-depend-on-data)": ("control",),
    "[Sequences](#sequences-and-optionals)": ("sequences",),
    "[Sound](#sound)": ("signals",),
    "[Random numbers](#random-numbers)": ("random",),
    "[Quantisation](#quantised-files)": ("quantized", "integer", "qlinear", "gguf"),
    "Dropped from the standard": ("early",),
    "[ONNX Runtime's own](#onnx-runtimes-own-operators)": ("fused", "fused_attention", "low_bit"),
}
"""The files of `hlprims.onnx.operators` that each row lists. Any other has a row of its own."""

SOURCE_INTRODUCTION = """\
# The source kernels as Halide directives

This is what `schedule="source"` comes to for one layer of each [source kernel](source-kernels.md).
AVX2's function is shown, and those of SSE4.1 and AVX-512 are folded under it. Maps are in the
source's layout: `blocked8`, or `blocked16` on AVX-512. Each command prints a whole file, which
[you can edit and run](exploring.md#any-schedule-as-halide-directives). Its bands and tasks follow
your CPU's caches, where this page has each target's usual ones.

The block of the output, such as `y_buffer`, fuses the outer loops into one parallel loop, `task`,
whose parts may follow the thread count. The block of `accumulator` is the tile in registers.

```python
import halide as hl
from hlprims.schedules import *
```
"""
STAGES_INTRODUCTION = """\
# Stages and variables

[A schedule's function](exploring.md#your-own-function) gets its algorithm's stages. Each table
lists them for one problem. Other problems may have more axes, longer lists, or `None` for a stage
that they do not need. Direct convolution's `results`, `accumulator` and `taps` stay between
releases. If another is renamed, the changelog says so.
[Fused layers](fusion.md#placing-the-layers-yourself) each have the stages of their own algorithm.

- **A Func** has a loop for each of its variables, listed innermost first. A variable is nothing but
  its name, so `hl.Var("c")` is the loop `c`. Printed loop nests call the Func by its field's name,
  or by the one in brackets.
- **An update** also loops over the axes of a reduction domain. The table has those of each update
  after a semicolon. They are `domain[0]` and so on, or `func.rvars(update)`.
- **`results`** has a Func for each output. `out.func` stores the first, and has the same variables
  in the order of the output's memory. A blocked layout adds `c_1`, the loop over blocks.
"""


def source_directives() -> Iterator[str]:
    yield SOURCE_INTRODUCTION
    for title, (name, text, options) in SOURCE_KERNELS.items():
        primitive = PRIMITIVES[name]
        for isa, label in ISAS.items():
            target = TARGETS[isa]
            if "layout" in primitive.options:
                options = options | {"layout": f"blocked{target.block}"}
            problem = primitive.problem(text, **options)
            job = primitive.untuned(problem, target, "auto", "source", primitive.weights)
            source = directives.written(job, directives.recorded(job)[1])
            function, _, knobs = source[source.index("def ") :].partition("\n\n# ")
            listing = f"```python\n{function}\n{knobs.partition(chr(10))[2]}```\n"
            if isa == "avx2":
                command = f"hlprims explain {_flags(name, text, options)} --isa {isa}"
                yield f"## {title}\n"
                yield f"```sh\n{command} \\\n    --schedule source --show directives\n```\n"
                yield listing
            else:
                yield f"<details><summary>{label}</summary>\n\n{listing}\n</details>\n"


def stages() -> Iterator[str]:
    yield STAGES_INTRODUCTION
    tables: dict[object, str] = {}
    users: dict[str, list[tuple[str, Job, str]]] = {}
    primitives = [primitive for primitive in PRIMITIVES.values() if primitive.is_built_in]
    for primitive in primitives:
        for kind in primitive.schedules:
            for job, example in itertools.islice(_examples(primitive, kind), 1):
                algorithm = kind.definition(job.problem).algorithm
                table = tables.setdefault(algorithm, "\n".join(_rows(job)))
                users.setdefault(table, []).append((primitive.name, job, example))
    listed = {type(job.knobs) for used in users.values() for _, job, _ in used}
    for kind in {kind for primitive in primitives for kind in primitive.schedules} - listed:
        raise ValueError(f"add a problem for {kind.__name__} to OTHER_PROBLEMS")
    for table, used in users.items():
        ops = ", ".join(dict.fromkeys(op for op, _, _ in used))
        kinds = ", ".join(dict.fromkeys(type(job.knobs).__name__ for _, job, _ in used))
        yield f"## {ops}: {kinds}\n\nFor `{used[0][2]}`:\n"
        yield f"| `stages.` | Variables | Notes |\n|---|---|---|\n{table}\n"


def _examples(primitive: Primitive, kind: type[Knobs]) -> Iterator[tuple[Job, str]]:
    target, layouts = TARGETS["avx2"], [{"layout": "plain"}] * ("layout" in primitive.options)
    texts = [problem_of(primitive), *OTHER_PROBLEMS]
    for options, text in itertools.product([FULLEST.get(primitive.name, {}), *layouts], texts):
        with contextlib.suppress(ValueError):
            problem = primitive.problem(text, **options)
            primitive.able(problem.planned(), "auto", kind)
            knobs = kind.default(problem.planned(), target).for_auto(problem.planned())
            job = primitive.untuned(problem, target, "auto", knobs)
            yield job, _flags(primitive.name, text, options)


def _rows(job: Job) -> Iterator[str]:
    found = dict(members({"": pipeline.define(job.nominal()).stages}))
    places = {path: place for place, path in enumerate(found)}

    def depth_first(path: str) -> list[int]:
        return [places[path[:end]] for end in range(len(path) + 1) if _ends(path, end)]

    for path in sorted(found, key=depth_first):
        value, (parent, _, field) = found[path], path.rpartition(".")
        note = _notes(type(found[parent])).get(field.removesuffix("[0]"), "") if path else ""
        name = f"`{path[1:]}`"
        if isinstance(value, hl.Func):
            updates = map(value.rvars, range(value.num_update_definitions()))
            loops = "; ".join(_names(axes) or "none" for axes in (value.args(), *updates))
            own = func_name(value.name())
            yield f"| {name}{f' ({own})' * (own != field)} | {loops} | {note} |"
        elif isinstance(value, hl.RDom):
            yield f"| {name} | A domain: {_names(axes_of(value))} | {note} |"
        elif value is None:
            yield f"| {name} | `None` here | {note} |"


def _ends(path: str, end: int) -> bool:
    return end == len(path) or path[end] in ".["


def _names(axes: list[hl.Var] | list[hl.RVar]) -> str:
    return ", ".join(loop_name(axis.name()) for axis in axes)


def _notes(kind: type) -> dict[str, str]:
    """Return the docstrings of a record's fields, which Python does not keep."""
    notes = {}
    for base in (base for base in kind.__mro__[::-1] if base.__module__.startswith("hlprims.")):
        for pair in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            match pair:
                case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(note))):
                    notes[field] = re.sub(INDEXED, "", " ".join(note.split())).strip()
    return notes | {"results": ""}


def _flags(name: str, text: str, options: dict[str, object]) -> str:
    flags = (f"--{key.replace('_', '-')} {value}" for key, value in options.items())
    return " ".join([name, text, *(flag.removesuffix(" True") for flag in flags)])


def with_operators(page: str) -> str:
    """Return the page on ONNX with its table of operators filled in."""
    kinds = {file: kind for kind, files in OPERATOR_KINDS.items() for file in files}
    rows: dict[str, list[str]] = {kind: [] for kind in OPERATOR_KINDS}
    for name, operator in OPERATORS.items():
        file = getattr(operator.function, "func", operator.function).__module__.split(".")[-1]
        kind = kinds["fused"] if "com.microsoft" in name else kinds.get(file, file.title())
        rows.setdefault(kind, []).append(name.split(".")[-1])
    lines = (f"| {kind} | {', '.join(sorted(names))} |\n" for kind, names in rows.items())
    table = "".join(["| Kind | Operators |\n|---|---|\n", *lines])
    return re.sub(r"(?<=generate.py. -->\n)(\|.*\n)+", table, page)


def pages() -> dict[Path, str]:
    parts = {"source-directives.md": source_directives(), "stages.md": stages()}
    texts = {name: "\n".join([NOTICE, "", *parts[name]]) for name in parts}
    texts["onnx.md"] = with_operators(Path(__file__).with_name("onnx.md").read_text())
    return {Path(__file__).with_name(name): text for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
