"""Plans a model until all the sizes of its bundle have a program, or a reason to have none."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hlprims.bundles import regions
from hlprims.bundles.spec import own_target
from hlprims.engine.program import Block, Call, Program, every_step, operands_of
from hlprims.graph.ir import UnsupportedError
from hlprims.graph.planner import Planner, Shape
from hlprims.problems import dims
from hlprims.problems.checks import MAX_EXTENT
from hlprims.problems.guards import Guards
from hlprims.problems.tensor import Tensor
from hlprims.schedules.targets import TARGETS

MAX_PLANS = 100
MAX_BYTES = 1 << 46
MAX_RESERVED = 256 << 20
"""A value whose size depends on data gets the most that it can need, unless that is more."""
LEAST_LIMIT = 1 << 24
"""A guard with so large a constant only keeps a size within what a type can hold."""


class Axis(NamedTuple):
    """One of an input. They are numbered through all the inputs."""

    title: str
    sizes: range
    first: int
    """The first that shares its size."""


class Refusal(NamedTuple):
    """Sizes that the model itself cannot take: those at which an empty program holds."""

    program: Program
    layer: str
    blamed: Sequence[int]
    """The axes that are in question."""


class Coverage:
    def __init__(self, planner: Planner, targets: Sequence[str]) -> None:
        self.programs = {target: list[Program]() for target in targets}
        self.refusals, self.axes = list[Refusal](), list[Axis]()
        self._planner, self._regions = planner, list[regions.Region]()
        self._errors: list[ValueError] = []
        firsts: dict[object, int] = {}
        for each, keys in zip(planner.inputs, planner.sharing(), strict=True):
            for axis, (size, key) in enumerate(zip(each.shape or (), keys, strict=True)):
                sizes = size if isinstance(size, range) else range(size, size + 1)
                first = firsts.setdefault(key, len(self.axes))
                self.axes.append(Axis(f"axis {axis} of {each.name!r}", sizes, first))
        # The largest sizes are the least likely to be a special case.
        self._box = {f"axis{axis.first}": axis.sizes[::-1] for axis in self.axes}
        usual = list(itertools.chain(*planner.guess()[0]))
        point: dict[str, int] | None = {f"axis{a.first}": usual[a.first] for a in self.axes}
        while point is not None:
            self._plan(point)
            point = regions.outside(self._regions, self._box)
        if not self.programs[targets[0]]:
            raise self._errors[0]
        programs = list(itertools.chain(*self.programs.values()))
        self.lent = {i for p in programs for i, o in enumerate(p.outputs) if is_unbounded(o.block)}
        """The outputs that stay in an instance's memory, since no caller could make room."""
        for program in programs:
            _lend(program, self.lent)
            _reserve(program, planner)
        layers = [
            call.label for each in self.programs[own_target(targets)] for call in each.calls()
        ]
        planner.schedules.check(layers)

    def _plan(self, point: Mapping[str, int]) -> None:
        planner, sizes = self._planner, (point[f"axis{axis.first}"] for axis in self.axes)
        shapes: Sequence[Shape] = [
            tuple(next(sizes) for _ in each.shape or ()) for each in planner.inputs
        ]
        sketch, is_first = None, not any(self.programs.values())
        try:
            sketch = planner.sketch(shapes, point)
            own = TARGETS[own_target([*self.programs])]
            made = [planner.program(sketch, TARGETS[t], True, own) for t in self.programs]
        except UnsupportedError:
            raise
        except ValueError as error:
            shapes, asked = (
                (sketch.shapes, sketch.guards) if sketch else planner.failure(shapes, point)
            )
            self._refuse(shapes, asked, error)
            if any(map(dims.stage, asked.conditions)):
                # Larger sizes fail too, and each layer's own limit would take a plan to show that.
                asked.conditions = dict.fromkeys(itertools.filterfalse(_is_limit, asked.conditions))
        else:
            shapes, asked = sketch.shapes, sketch.guards
            for programs, program in zip(self.programs.values(), made, strict=True):
                programs.append(program)
        flat = list(itertools.chain(*shapes))
        if (is_first and asked.has_pins) or len(self._regions) == MAX_PLANS:
            free = [(a, size) for a, size in zip(self.axes, flat, strict=True) if a.sizes[1:]]
            pinned = [a.title for a, size in free if dims.are_fixed([asked.simplified(size)])]
            what = " and of ".join(pinned) or "a value whose size depends on data"
            if pinned or asked.stages or not free:
                why = f", because of {planner.obstacle}" * bool(planner.obstacle)
                raise UnsupportedError(f"the model needs another plan for each size of {what}{why}")
            if len(self._regions) == MAX_PLANS:
                raise UnsupportedError(f"these ranges of sizes need over {MAX_PLANS} plans")
        self._regions.append(self._region(flat, asked))

    def _refuse(self, shapes: Sequence[Shape], asked: Guards, error: ValueError) -> None:
        self._errors.append(error)
        if not any(map(dims.stage, asked.conditions)):
            names, sizes = (
                {atom.text for atom in dims.symbols(asked.latest)},
                itertools.chain(*shapes),
            )
            blamed = [i for i, size in enumerate(sizes) if str(size) in names]
            program = Program([Tensor("", shape) for shape in shapes], [], [], [*asked.conditions])
            layer, colon, _ = str(error).partition(": ")
            free = [i for i, axis in enumerate(self.axes) if axis.sizes[1:]]
            self.refusals.append(Refusal(program, layer if colon else "the model", blamed or free))

    def _region(self, sizes: Sequence[int], asked: Guards) -> regions.Region:
        """Return where a plan holds, in symbols that all plans share."""
        conditions, shared = list[int](), dict[str, int]()
        for axis, size in zip(self.axes, sizes, strict=True):
            own = dims.symbol(f"axis{axis.first}", axis.sizes[0], axis.sizes[0], axis.sizes[-1])
            if dims.are_fixed([size]):
                conditions += own - size, size - own
            shared[str(size)] = own
        for atom in (a for each in asked.conditions for a in dims.symbols(each) if a.stage):
            known = self._box.get(atom.text, [0])
            least, most = min(atom.least, known[0]), max(atom.most, known[-1])
            self._box[atom.text] = range(max(least, -MAX_EXTENT), min(most, MAX_EXTENT) + 1)
        left = regions.narrowed_to([*conditions, *asked.conditions], shared)
        return [-1] if left is None else left


def _is_limit(condition: int) -> bool:
    return isinstance(condition, dims.Dim) and condition.terms.get((), 0) >= LEAST_LIMIT


def is_unbounded(block: Block) -> bool:
    return dims.stage(block.nbytes) > 0 and dims.bounds(block.nbytes)[1] > MAX_RESERVED


def _lend(program: Program, lent: Collection[int]) -> None:
    slots = itertools.count(len(program.inputs))
    for i, output in enumerate(program.outputs):
        output.block.slot = None if i in lent else next(slots)


def _reserve(program: Program, planner: Planner) -> None:
    """Give each block that has a bound the most that it can need, so that no run needs more."""
    pairs = zip(program.outputs, planner.source.outputs, strict=True)
    titles: dict[Block, str] = {o.block: f"the output {each.name!r}" for o, each in pairs}
    for step in every_step(program.steps):
        origins = step.label.origins if isinstance(step, Call) else ()
        for operand in operands_of(step):
            titles.setdefault(
                operand.block, f"a value of {origins[0][0]!r}" if origins else "a value"
            )
    for block, title in (pair for pair in titles.items() if not is_unbounded(pair[0])):
        if (most := dims.bounds(block.nbytes)[1]) > MAX_BYTES:
            raise UnsupportedError(f"at the largest of these sizes, {title} takes {most} bytes")
        if block.is_in_arena:
            block.nbytes = most
