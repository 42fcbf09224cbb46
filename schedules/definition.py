"""The Halide side of a schedule, which is imported only to compile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from hlprims.algorithms.base import Inputs, Prefetch, Stages
from hlprims.problems.problem import Problem
from hlprims.schedules.knobs import Knobs
from hlprims.schedules.loops import Output
from hlprims.schedules.targets import Target

P = TypeVar("P", bound=Problem)
K = TypeVar("K", bound=Knobs)
In = TypeVar("In", bound=Inputs)
S = TypeVar("S", bound=Stages)


@dataclass(frozen=True)
class Definition(Generic[P, K, In, S]):
    """An algorithm, and the loop nest that schedules its stages."""

    algorithm: Callable[[P, In], S]
    nest: Callable[[S, list[Output], K, P, Target], None]
    read: Callable[[Inputs, K, P, Target], In] | None = None
    """Settles how the algorithm reads its inputs, such as whether a window skips its padding."""
    prefetch: Callable[[In, K, P, Target], Prefetch | None] | None = None
    """Says which weights the inner loop fetches for later, if the knobs ask for that."""


AnyDefinition: TypeAlias = Definition[Any, Any, Any, Any]
