"""The call of any primitive, as a user's operator made it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hlprims.engine.arrays import as_array
from hlprims.engine.recipe import Recipe
from hlprims.engine.requests import Request, recipe_of
from hlprims.engine.views import View
from hlprims.graph.ir import Shape
from hlprims.graph.kinds.control import Effect
from hlprims.problems import guards
from hlprims.problems.dims import Dim


@dataclass(frozen=True, eq=False)
class Traced(Effect):
    """Its inputs are those of the request's arrays that are not constants. No pass looks inside."""

    request: Request
    names: Sequence[str]
    """Of the arrays that the inputs are."""
    outputs: Sequence[tuple[Shape, str]] = ()

    def posed(self, views: Sequence[View]) -> tuple[Request, Recipe]:
        """Return the call on inputs that lie so."""
        arrays = self.request.arrays | dict(zip(self.names, views, strict=True))
        request = self.request._replace(arrays=arrays, options=_simplified(self.request.options))
        # Two arrays may have different symbols for one size, which the problem now finds equal.
        plain = {name: as_array(name, array) for name, array in arrays.items()}
        for tensor in request.describe(plain, *request.options).inputs:
            if tensor.name in plain:
                guards.agree(plain[tensor.name].shape, tensor.shape)
        return request, recipe_of(request)


def _simplified(option: Any) -> Any:
    if type(option) in (tuple, list):
        return type(option)(map(_simplified, option))
    return guards.simplified((option,))[0] if isinstance(option, Dim) else option
