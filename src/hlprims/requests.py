"""How a public function's arguments become a call now, or a plan for later.

A public function only gathers its arguments into a `Request`. The decorator runs that request,
and `plan` takes it instead.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from hlprims.arrays import Array, Blocked, Constant, as_array, dtype_of
from hlprims.plans import Plan, Recipe
from hlprims.problems.problem import Problem
from hlprims.runtime import cpu
from hlprims.runtime.recent import Recent
from hlprims.schedules.knobs.base import Knobs

Arguments = ParamSpec("Arguments")
Schedule = Knobs | str | None

_plans: Recent[Plan] = Recent(512)


class Request(NamedTuple):
    primitive: str
    describe: Callable[..., Problem]
    """Poses the problem, from the arrays by name (with "out" if it is one) and the options."""
    arrays: dict[str, Any]
    """By the names of the problem's inputs, and in their order."""
    options: tuple[Any, ...]
    """Their repr must tell them apart: it is how a repeated call finds its plan."""
    out: Any
    isa: str | None
    schedule: Schedule
    algorithm: str = "auto"


def primitive(gather: Callable[Arguments, Request]) -> Callable[Arguments, Any]:
    @functools.wraps(gather)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        request = gather(*args, **kwargs)
        arrays = [as_array(name, value) for name, value in request.arrays.items()]
        key = (
            request.describe,
            repr((request.options, request.schedule, request.algorithm)),
            cpu.choose_isa(request.isa),
            *request.arrays,
            *map(_signature, arrays),
            _signature(request.out),
        )
        known = _plans.get(key) or _plans.put(key, Plan(_recipe(request), {}))
        return known(*arrays, out=request.out)

    run.gather = gather  # type: ignore[attr-defined]
    run.__annotations__ = {**gather.__annotations__, "return": Any}
    return run


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Check, compile and pack once for `function(*args, **kwargs)`, and return a plan to call.

    Arrays wrapped in `hp.constant` become part of the plan. The others are only examples of shape,
    type and layout, and the plan takes them at each call, in order, with any batch size.
    """
    if not hasattr(function, "gather"):
        raise TypeError(f"plan takes a primitive such as hp.conv first, not {function!r}")
    request = function.gather(*args, **kwargs)
    constants = {name: a.array for name, a in request.arrays.items() if isinstance(a, Constant)}
    return Plan(_recipe(request), constants)


def _recipe(request: Request) -> Recipe:
    arrays = {name: as_array(name, value) for name, value in request.arrays.items()}
    out = {"out": request.out} if isinstance(request.out, np.ndarray | Blocked) else {}
    problem = request.describe(arrays | out, *request.options)
    for tensor in problem.inputs:
        if tensor.name in arrays:
            if not tensor.casts:
                dtype_of(tensor.name, arrays[tensor.name], [tensor.dtype])
            if (shape := arrays[tensor.name].shape) != tensor.shape:
                raise ValueError(f"{tensor.name} must have shape {tensor.shape}, not {shape}")
    return Recipe(request.primitive, problem, request.algorithm, request.isa, request.schedule)


def _signature(array: Array | object) -> Hashable:
    if isinstance(array, np.ndarray):
        return array.shape, array.strides, array.dtype
    return (array.shape, array.layout, array.dtype) if isinstance(array, Blocked) else None
