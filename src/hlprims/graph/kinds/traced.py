"""The call of any primitive, as a user's operator made it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hlprims.engine.arrays import Constant, as_array
from hlprims.engine.recipe import Recipe
from hlprims.engine.requests import Request, recipe_of
from hlprims.engine.views import View
from hlprims.graph.ir import Shape
from hlprims.graph.kinds.control import Effect
from hlprims.problems import guards
from hlprims.problems.dims import Dim


@dataclass(frozen=True, eq=False)
class Traced(Effect):
    """Its inputs are those of the call's arrays that are not constants. No pass looks inside."""

    gather: Callable[..., Request]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    arrays: Mapping[str, Any]
    """What the arguments came to at first. A view stands for each input."""
    outputs: Sequence[tuple[Shape, str]] = ()

    @property
    def names(self) -> list[str]:
        """Those of the inputs."""
        return [name for name, array in self.arrays.items() if isinstance(array, View)]

    def posed(self, views: Sequence[View]) -> tuple[Request, Recipe]:
        """Make the call again, on inputs that lie so. The other arrays are marked as constants."""
        fixed = {name: Constant(as_array(name, array)) for name, array in self.arrays.items()}
        arrays = fixed | dict(zip(self.names, views, strict=True))
        places = {id(array): name for name, array in self.arrays.items()}

        def current(argument: Any) -> Any:
            if id(argument) in places:
                return arrays[places[id(argument)]]
            if type(argument) in (tuple, list):
                return type(argument)(map(current, argument))
            return guards.simplified((argument,))[0] if isinstance(argument, Dim) else argument

        named = {key: current(value) for key, value in self.kwargs.items()}
        request = self.gather(*map(current, self.args), **named)._replace(arrays=arrays)
        # Two arrays may have different symbols for one size, which the problem now finds equal.
        plain = {name: as_array(name, array) for name, array in arrays.items()}
        for tensor in request.describe(plain, *request.options).inputs:
            if tensor.name in plain:
                guards.agree(plain[tensor.name].shape, tensor.shape)
        return request, recipe_of(request)
