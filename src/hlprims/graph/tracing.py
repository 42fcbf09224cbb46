"""Runs a user's operator on a graph's values. Each primitive that it calls becomes a node."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from hlprims.engine.registry import PRIMITIVES, register
from hlprims.engine.requests import TRACER, Request
from hlprims.engine.views import View
from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.control import Result
from hlprims.graph.kinds.traced import Traced
from hlprims.graph.lowering.jobs import Jobs
from hlprims.graph.ops.nodes import elements_of
from hlprims.problems import guards
from hlprims.problems.checks import axis_of
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import CHANNEL_BLOCKS
from hlprims.schedules.custom import pickled


@dataclass(frozen=True, eq=False)
class Activation(View):
    """What an operator is given in place of an array that exists only when the model runs."""

    value: Value = field(kw_only=True, repr=False)

    def reshape(self, *shape: Any) -> "Activation":
        return _activation(ops.reshape(self.value, _listed(shape)))

    def transpose(self, *axes: Any) -> "Activation":
        order = [axis_of(axis, self.ndim) for axis in _listed(axes)]
        return _activation(ops.transpose(self.value, order or range(self.ndim)[::-1]))

    def astype(self, dtype: Any) -> "Activation":
        return _activation(ops.cast(self.value, np.dtype(dtype).name))

    def tolist(self) -> Any:
        """Return its elements, if they follow from the sizes of the model's inputs."""
        return self.__array__() if (known := elements_of(self.value)) is None else known.tolist()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("an activation has no elements yet; only a primitive can compute with it")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("an activation is rearranged only by reshape and transpose")

    # A view's own methods would change the strides, and leave the value as it is.
    transposed = sliced = reshaped = _refuse


@dataclass(frozen=True)
class UserOperator:
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"an operator must be a function, not {self.function!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (pickled(self.function),)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Value] | None:
        """Return the results, or None if the function declines with `NotImplemented`."""
        token = TRACER.set(_record)
        try:
            made = self.function(*map(_given, args), **{k: _given(v) for k, v in kwargs.items()})
        finally:
            TRACER.reset(token)
        if made is NotImplemented:
            return None
        return list(map(_result, made if isinstance(made, tuple | list) else [made]))


def call(primitive: Callable[..., Any], *inputs: Value, **options: Any) -> list[Value]:
    """Return the results of one of our primitives that no pass needs to know."""
    return UserOperator(primitive)(inputs, options) or []


def _restored(function: bytes) -> UserOperator:
    return UserOperator(pickle.loads(function))


def _listed(numbers: Sequence[Any]) -> Sequence[int]:
    return numbers[0] if len(numbers) == 1 and isinstance(numbers[0], tuple | list) else numbers


def _activation(value: Value) -> Activation:
    dense = View.dense(value.shape, value.dtype)
    return Activation(dense.shape, dense.strides, dense.dtype, value=value)


def _given(argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return list(map(_given, argument))
    if not isinstance(argument, Value):
        return argument
    if argument.data is None:
        return _activation(argument)
    shared = argument.data.view()
    shared.flags.writeable = False  # Other nodes may read it too.
    return shared


def _result(made: Any) -> Value:
    if isinstance(made, Activation):
        return made.value
    if not isinstance(made, np.ndarray | np.generic):
        raise TypeError(f"an operator must return what a primitive gave, or an array, not {made!r}")
    return constant(made)


def _record(gather: Callable[..., Request], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return a call's results as values of the graph, or None if it reads only constants."""
    request = gather(*args, **kwargs)
    inputs = {k: a.value for k, a in request.arrays.items() if isinstance(a, Activation)}
    if not inputs:
        return None
    if request.out is not None:
        raise UnsupportedError("a model places each result itself, so leave out out=")
    if request.primitive.name not in PRIMITIVES:  # It has come with a pickled model.
        register(request.primitive)
    op = Traced(gather, args, kwargs, request.arrays)

    def posed() -> Problem:
        recipe = op.posed([View.dense(value.shape, value.dtype) for value in inputs.values()])[1]
        # If the kernel needs a size compiled in, the planner should know before it compiles any.
        return Jobs().with_run_time_sizes(recipe).problem

    _check(request.primitive.name, problem := guards.settled(posed))
    reads = (ops.cast(inputs[t.name], t.dtype) for t in problem.inputs if t.name in inputs)
    outputs = [(tensor.shape, tensor.dtype) for tensor in problem.outputs]
    call = ops.apply(replace(op, outputs=outputs), *reads)
    results = tuple(_activation(ops.apply(Result(i), call)) for i in range(len(outputs)))
    return results if results[1:] else results[0]


def _check(name: str, problem: Problem) -> None:
    for tensor in problem.inputs + problem.outputs:
        if tensor.name == PREVIOUS_OUT and tensor in problem.inputs:
            raise UnsupportedError("in a model, use the post-op add in place of sum")
        if tensor.layout in CHANNEL_BLOCKS:
            raise UnsupportedError(f"{name}'s {tensor.name} is blocked, which no model's value is")
    if problem.checks_values and not PRIMITIVES[name].is_built_in:
        raise UnsupportedError(f"{name} checks its inputs in Python, which a model does not run")
