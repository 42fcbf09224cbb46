"""How a public function's arguments become a call now, or a plan for later.

A public function only gathers its arguments into a `Request`. The decorator runs that request,
and `plan` takes it instead.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from hlprims.engine import kernels, layers, quantized
from hlprims.engine.arrays import Array, Blocked, Constant, Quantized, as_array, check_type
from hlprims.engine.plans import Plan
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES, Primitive
from hlprims.engine.views import View
from hlprims.problems import sizes
from hlprims.problems.problem import Problem
from hlprims.runtime import cpu
from hlprims.schedules.custom import CustomSchedule
from hlprims.schedules.custom import Schedule as Schedule

Arguments = ParamSpec("Arguments")
TRACER: ContextVar[Callable[..., Any] | None] = ContextVar("tracer", default=None)
"""While a model translates a user's operator, this takes each call, or declines it with None."""


class Precompiled(ABC):
    """A kernel that was built earlier, which `plan` takes in place of a primitive."""

    @abstractmethod
    def _plan(self, arrays: Sequence[Any], dynamic: Any, **options: Any) -> Plan: ...


class Request(NamedTuple):
    primitive: Primitive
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
    """Turn a function that returns a `Request` into one that runs it, and that `plan` takes."""

    @functools.wraps(gather)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        if (tracer := TRACER.get()) and (results := tracer(gather, args, kwargs)) is not None:
            return results
        request = gather(*args, **kwargs)
        arrays = [as_array(name, value) for name, value in request.arrays.items()]
        if not (known := _plan_of(outline(request, arrays))):
            known.append(layers.plan_for(recipe_of(request)))
        return known[0](*arrays, out=request.out)

    run.gather = gather  # type: ignore[attr-defined]
    run.__annotations__ = {**gather.__annotations__, "return": Any}
    return run


def plan(
    function: Callable[..., Any],
    /,
    *args: Any,
    dynamic: bool | Sequence[str] = False,
    **kwargs: Any,
) -> Plan:
    """Check, compile and pack once for `function(*args, **kwargs)`, and return a plan to call.

    Arrays wrapped in `hp.constant` become part of the plan. The others are only examples of shape,
    type and layout, and the plan takes them at each call, in order, with any batch size. With
    `dynamic=True` it takes any size of image too, or with a list such as `["ih"]` only those sizes.
    """
    if isinstance(function, Precompiled):
        return function._plan(args, dynamic, **kwargs)
    return Plan(*_ingredients(function, args, kwargs, dynamic))


def plan_all(
    calls: Iterable["functools.partial[Any]"], /, *, dynamic: bool | Sequence[str] = False
) -> Iterator[Plan]:
    """Yield what `plan` would return for each `functools.partial(hp.conv, x, ...)`, in order.

    Every call is checked now. The kernels compile on all cores while the plans are taken.
    """
    wanted = []
    for call in calls:
        if not isinstance(call, functools.partial):
            raise TypeError(
                "plan_all takes calls such as functools.partial(hp.conv, x, w), "
                f"not {type(call).__name__}"
            )
        wanted.append(_ingredients(call.func, call.args, call.keywords, dynamic))
    jobs = kernels.compile_all([recipe.job(tuple(constants)) for recipe, constants in wanted])
    return (Plan(*parts, job) for parts, job in zip(wanted, jobs, strict=True))


def _ingredients(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic: bool | Sequence[str]
) -> tuple[Recipe, dict[str, Array]]:
    if not hasattr(function, "gather"):
        raise TypeError(f"plan takes a primitive such as hp.conv first, not {function!r}")
    request = function.gather(*args, **kwargs)
    constants = {name: a.array for name, a in request.arrays.items() if isinstance(a, Constant)}
    recipe = recipe_of(request)
    return replace(recipe, problem=sizes.with_dynamic(recipe.problem, dynamic)), constants


def forget_plans() -> None:
    """Make plain calls choose their schedules again, as they should after tuning."""
    _plan_of.cache_clear()


@functools.lru_cache(maxsize=512)
def _plan_of(call: Hashable) -> list[Plan]:
    """Return the place for the plan of such calls. It is empty until one has been made."""
    return []


def outline(request: Request, arrays: Iterable[Array]) -> Hashable:
    """Return all that a request's recipe depends on, given its arguments as arrays."""
    return (
        request.describe,
        request.primitive._kinds,
        repr((request.options, request.schedule, request.algorithm)),
        cpu.choose_isa(request.isa),
        *request.arrays,
        *map(_signature, arrays),
        _signature(request.out),
    )


def recipe_of(request: Request) -> Recipe:
    arrays = {name: as_array(name, value) for name, value in request.arrays.items()}
    out = (
        {"out": request.out}
        if isinstance(request.out, np.ndarray | Blocked | Quantized | View)
        else {}
    )
    if PRIMITIVES.get(request.primitive.name) is None:
        raise ValueError(f"{request.primitive.name} is unknown; pass its entry to register first")
    problem = request.describe(arrays | out, *request.options)
    if list(arrays) != (names := [tensor.name for tensor in quantized.arguments(problem)]):
        raise TypeError(f"a Request must have the arrays {names} in that order, not {list(arrays)}")
    check_examples(problem, arrays)
    schedule = request.schedule
    if callable(schedule) and not isinstance(schedule, type):
        schedule = CustomSchedule(schedule)  # which pickles
    return Recipe(request.primitive.name, problem, request.algorithm, request.isa, schedule)


def check_examples(problem: Problem, arrays: Mapping[str, Array]) -> None:
    for tensor in problem.inputs:
        if tensor.name in arrays:
            check_type(tensor, arrays[tensor.name])
            if (shape := arrays[tensor.name].shape) != tensor.shape:
                raise ValueError(f"{tensor.name} must have shape {tensor.shape}, not {shape}")


def _signature(array: Array | object) -> Hashable:
    if isinstance(array, (np.ndarray, View)):
        return array.shape, array.strides, array.dtype
    if isinstance(array, Quantized):
        return _signature(array.data), array.axis, array._has_zero_point
    return (array.shape, array.layout, array.dtype) if isinstance(array, Blocked) else None
