"""Collects a program's steps: calls of kernels on views of blocks, and the packing before them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import as_array
from hlprims.engine.program import Block, Branch, Call, Operand, Step
from hlprims.engine.recipe import Recipe
from hlprims.engine.requests import Request, outline, recipe_of
from hlprims.engine.views import View
from hlprims.generators.job import Job
from hlprims.graph.ir import Node, Origin
from hlprims.graph.lowering.jobs import Jobs
from hlprims.graph.scheduling import Layer, name_for
from hlprims.ops.reorder.functions import copy
from hlprims.problems import guards
from hlprims.problems.attention import Attention
from hlprims.problems.recurrence import Recurrence
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native


class Place(NamedTuple):
    block: Block
    view: View

    @classmethod
    def new(cls, view: View, slot: int | None = None) -> Self:
        """The view is dense."""
        return cls(Block(view.nbytes, slot), view)

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(Block(tensor.span if tensor.has_gaps else tensor.nbytes), View.of(tensor))

    def operand(self, tensor: Tensor) -> Operand:
        return Operand(self.block, self.view.offset, tensor)

    @property
    def whole(self) -> Operand:
        """One that is dense, in its own shape."""
        return self.operand(Tensor("", self.view.shape, dtype=self.view.dtype.name))

    @property
    def flat(self) -> Operand:
        """The elements of one that is dense, as a vector."""
        return self.operand(Tensor("", (math.prod(self.view.shape),), dtype=self.view.dtype.name))


class Steps:
    def __init__(self, jobs: Jobs, names: Iterable[str] = ()) -> None:
        """`names` are those that layers of the model have already."""
        self.jobs, self.made, self._names = jobs, list[Step](), set(names)
        self._constants: dict[Any, Place] = {}

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Step]]:
        """Collect those of a branch or of a loop's body."""
        outer, self.made = self.made, []
        yield self.made
        self.made = outer

    def constant(self, array: NDArray[Any]) -> Place:
        key = (_native.address(array), array.shape, array.strides, array.dtype)
        if key not in self._constants:
            start, end = np.lib.array_utils.byte_bounds(array)
            view = View(array.shape, array.strides, array.dtype)
            self._constants[key] = Place(Block(end - start, data=array), view)
        return self._constants[key]

    def builtin(self, name: str, operands: Sequence[Operand], origins: Sequence[Origin]) -> None:
        layer = Layer(origins, name=self._named(origins))
        self.made.append(Call(name, operands, layer))

    def copy(self, source: Place, target: Place, reader: Node | None) -> None:
        if 0 not in target.view.shape:
            request = copy.gather(source.view, target.view.shape, out=target.view)  # type: ignore[attr-defined]
            origins = [o._replace(operation="copy") for o in (reader.origins[:1] if reader else ())]
            recipe = recipe_for(request)
            tensors = recipe.problem.inputs + recipe.problem.outputs
            for view, tensor in zip((source.view, target.view), tensors, strict=True):
                if not view.lies_like(View.of(tensor)):
                    raise ValueError(
                        f"no kernel copies shape {view.shape} at strides {view.strides}"
                    )
            self.call(recipe, {"x": source, "y": target}, origins)

    def call(
        self,
        recipe: Recipe,
        places: Mapping[str, Place],
        origins: Sequence[Origin],
        constants: Sequence[str] = (),
        pitches: tuple[tuple[str, int], ...] = (),
    ) -> None:
        name, jobs = self._named(origins), self.jobs
        if all(0 in tensor.shape for tensor in recipe.problem.outputs):
            return
        given = name if name in jobs.schedules.named else None
        asked = replace(recipe, pitches=pitches), given, tuple(constants)
        found = guards.once((jobs, *asked), lambda: jobs.choices(*asked))
        calls = [
            _calls(job, compiled, places, layer._replace(origins=origins, name=name))
            for job, compiled, layer in found
        ]
        self.made += [Branch(found[0].layer.condition, *calls)] if calls[1:] else calls[0]

    def _named(self, origins: Sequence[Origin]) -> str:
        self._names.add(name := name_for(origins, self._names))
        return name


def recipe_for(request: Request) -> Recipe:
    arrays = (as_array(*named) for named in request.arrays.items())
    return guards.once(outline(request, arrays), lambda: recipe_of(request))


def _calls(job: Job, compiled: Job, places: Mapping[str, Place], layer: Layer) -> list[Step]:
    calls, operands = list[Step](), []
    # Trained weights hold denormals, on which a multiplication can take a hundred times as long.
    is_product = bool(job.problem.factors) or isinstance(job.problem, Attention | Recurrence)
    for tensor in job.inputs + job.outputs:
        place = places[tensor.name]
        if packing := job.packings.get(tensor.name):
            (source,), (packed,) = packing.inputs, packing.outputs
            block, label = (
                Block(packed.nbytes),
                layer._replace(recipe=None, algorithm=packing.algorithm, schedule=""),
            )
            kernel = compiled.packings[tensor.name].nominal()
            ends = [place.operand(source), Operand(block, 0, packed)]
            call = Call(kernel, ends, label, is_product)
            if place.block.data is None:
                calls.append(call)
            else:
                # With a block of its own there is no cycle, and the source is freed at once.
                block = replace(block, packing=call)
            operands.append(Operand(block, 0, tensor))
        else:
            operands.append(place.operand(job.stored(tensor)))
    return [*calls, Call(compiled, operands, layer, is_product)]
