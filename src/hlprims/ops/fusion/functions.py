"""Layers that run as one kernel."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hlprims.engine import memory
from hlprims.engine.arrays import Array, Quantized
from hlprims.engine.requests import Request, Schedule, primitive, recipe_of
from hlprims.engine.views import View
from hlprims.ops.fusion.entry import chain
from hlprims.problems import dims
from hlprims.problems.fusion import Fusion, Layer, prefixed
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.tensor import Tensor, layout_words
from hlprims.problems.types import checked_parameters
from hlprims.runtime import cpu
from hlprims.schedules.targets import TARGETS


@primitive
def fuse(
    x: Any,
    *layers: Callable[..., Any],
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Pass `x` through the layers as one kernel, so that what lies between them stays in cache.

    A layer is a primitive, or one with keywords: `functools.partial(hp.conv, w=w, padding=1)`.
    Each keeps its own algorithm and loop nest, and `schedule` places one inside the other.
    """
    if len(layers) < 2:
        raise TypeError(f"fuse takes an array and then two layers or more, not {len(layers)}")
    requests: list[Request] = []
    posed: list[Layer] = []
    for number, layer in enumerate(layers, 1):
        given = _stand_in(posed[-1].problem.outputs[0]) if posed else x
        requests.append(_request(number, layer, given, out if number == len(layers) else None))
        posed.append(_posed(number, requests[-1], number == len(layers)))
        wanted = posed[-1].problem.inputs[0]
        if number > 1 and not _fits(given, wanted):
            # Some layers can write another layout than they read.
            request = requests[-2]._replace(out=_memory(wanted))
            posed[-2] = _posed(number - 1, request, False)
            if not _fits(_stand_in(written := posed[-2].problem.outputs[0]), wanted):
                raise ValueError(
                    f"layer {number} takes {layout_words(wanted)} data, but layer {number - 1} "
                    f"gives {layout_words(written)}; put hp.reorder between them"
                )

    arrays = {
        prefixed(index, name): array
        for index, request in enumerate(requests)
        for name, array in list(request.arrays.items())[bool(index) :]
    }
    whole = Fusion.of(posed)
    own_isa = TARGETS[cpu.choose_isa(isa)].serving(whole).name
    whole = replace(whole, layers=tuple(replace(each, isa=own_isa) for each in whole.layers))
    entry = chain([request.primitive for request in requests])
    # A primitive of one's own may be defined again, and then its function tells the two apart.
    options = (whole, [request.describe for request in requests])
    return Request(entry, _describe, arrays, options, out, isa, schedule)


def _describe(arrays: Mapping[str, Array], problem: Fusion, _functions: object) -> Fusion:
    return problem


def _request(number: int, layer: Any, x: Any, out: Any) -> Request:
    call = functools.partial(layer) if callable(layer) else None
    if not (call and hasattr(call.func, "gather")) or call.func is fuse:
        raise TypeError(
            f"layer {number} must be a primitive such as hp.softmax, or one with keywords such as "
            f"functools.partial(hp.conv, w=w), not {layer!r}"
        )
    if call.args:
        raise TypeError(f"layer {number} gets its input first, so give its arguments by keyword")
    for key in sorted({"out", "isa"} & call.keywords.keys()):
        raise TypeError(f"give {key} to fuse, and not to layer {number}")
    request: Request = call.func.gather(x, **call.keywords)
    if next(iter(request.arrays.values())) is not x:
        raise TypeError(f"layer {number} must take its first argument as its first array")
    return request._replace(out=out)


def _posed(number: int, request: Request, is_last: bool) -> Layer:
    who = f"layer {number}, {request.primitive.name}"
    try:
        problem = (recipe := recipe_of(request)).problem
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{who}: {error}"
        ) from None
    if len(problem.outputs) > 1:
        raise ValueError(f"{who}, has {len(problem.outputs)} results; a fused layer must have one")
    if problem.checks_values:
        raise ValueError(f"{who}, checks its inputs' values before it runs, and cannot be fused")
    if not is_last and any(tensor.name == PREVIOUS_OUT for tensor in problem.inputs):
        raise ValueError(f"{who}, has the sum post-op, but only the last layer has an out")
    return Layer(recipe.primitive, problem.with_rows(), recipe.algorithm, recipe.schedule)


def _memory(tensor: Tensor) -> Any:
    """Return an array like the tensor's, which is never touched. A model's sizes may be symbols."""
    return memory.allocator(tensor)() if dims.are_fixed(tensor.shape) else View.of(tensor)


def _stand_in(tensor: Tensor) -> Array:
    data: Array = _memory(tensor)
    if not (given := tensor.quantization):
        return data
    assert not isinstance(data, Quantized)
    scale, zero_point = given.fixed or (1, np.int8(given.has_zero_point))
    return Quantized._unchecked(data, *checked_parameters(scale, zero_point, tensor.dtype), None)


def _fits(array: Array, tensor: Tensor) -> bool:
    return memory.conforms(array.data if isinstance(array, Quantized) else array, tensor)
